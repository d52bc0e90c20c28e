"""The preprocessing parameters of `cluster`, and their validation."""

from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

from xpmeans._validation.parameters import check_choice

Scale = Literal["auto", "standard", "minmax", "robust"]
NanPolicy = Literal["omit", "impute"]

MAX_OUTLIER_FRACTION = 0.5


class PreprocessOptions(NamedTuple):
    """The preprocessing parameters of `cluster`. The command line looks its arguments up by these field names."""

    columns: Any = None
    exclude: Any = None
    categorical: Any = None
    scale: Scale | None = "auto"
    missing: Any = ()
    outliers: float | Literal["auto"] | None = "auto"
    weights: Any = None
    nan_policy: NanPolicy = "omit"

    def validate(self) -> PreprocessOptions:
        """Raise `ValueError` for an invalid option. In the result, `outliers` is None if no row can be an outlier."""
        scale: Any = self.scale
        if not isinstance(self.scale, str | None) or scale not in (*get_args(Scale), None, "none"):
            raise ValueError(f"scale must be 'auto', 'standard', 'minmax', 'robust' or None, not {scale!r}.")
        if scale == "none":  # the command line's spelling
            scale = None
        outliers: Any = self.outliers
        if isinstance(outliers, str) and outliers == "auto":
            outliers = "auto" if scale == "auto" else None
        elif isinstance(outliers, Real) and 0 <= float(outliers) < MAX_OUTLIER_FRACTION:
            outliers = float(outliers) or None
        elif outliers is not None:
            raise ValueError(
                f"outliers must be 'auto', None or a fraction below {MAX_OUTLIER_FRACTION}, such as 0.01, "
                f"not {outliers!r}."
            )
        if not isinstance(self.weights, str | Real | None):
            raise ValueError(f"weights must be the name of a column, not a {type(self.weights).__name__}.")
        check_choice("nan_policy", self.nan_policy, get_args(NanPolicy))
        return self._replace(scale=scale, outliers=outliers)
