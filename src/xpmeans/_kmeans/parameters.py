"""The parameters of `KMeans` as the user passed them. Does not import scikit-learn, which is slow to load."""

from typing import Any, Literal, NamedTuple

from xpmeans._backends.metric import EUCLIDEAN, NAN_EUCLIDEAN, Metric
from xpmeans._backends.sparse_matrix import SparseView
from xpmeans._kmeans import fitting
from xpmeans._kmeans.assignment import Algorithm
from xpmeans._kmeans.fit_config import Effort, InitSpec, KMeansConfig, MetricName, NanPolicy
from xpmeans._kmeans.size_constraints import SizeConstraints, validate_size_constraints
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import (
    check_center_metric,
    check_choice,
    check_integer,
    check_random_state,
    resolve_resources,
)


class KMeansParameters(NamedTuple):
    """The unvalidated parameters of `KMeans`, except `n_clusters` and `copy_x`. The field names are public."""

    init: Any = "k-means++"
    n_init: int | Literal["auto"] = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    verbose: int = 0
    random_state: Any = None
    algorithm: Algorithm = "auto"
    effort: Effort = "refined"
    metric: MetricName = "euclidean"
    p: float = 2.0
    nan_policy: NanPolicy = "raise"
    min_size: int | None = None
    max_size: int | None = None
    device: str | None = None
    working_memory: int | str | None = None
    n_threads: int | None = None

    @property
    def resolved_metric(self) -> Metric:
        """The `Metric` that `metric`, `p` and `nan_policy` specify."""
        metric = check_center_metric(self.metric, self.p)
        if check_choice("nan_policy", self.nan_policy, ("raise", "omit")) == "raise":
            return metric
        if metric != EUCLIDEAN:
            raise ValueError(f"nan_policy='omit' requires metric='euclidean', not {self.metric!r}; fill the NaN first.")
        return NAN_EUCLIDEAN

    @property
    def supports_sharding(self) -> bool:
        """Whether `X` may stay sharded. Lp centers and size constraints need all rows of a cluster together."""
        return self.resolved_metric.p == 2 and self.min_size is None and self.max_size is None

    def fit(self, X: Array, n_clusters: int) -> fitting.Result:
        """Validate the parameters and fit the validated matrix `X`."""
        return fitting.fit_kmeans(X, self.build_config(X, n_clusters))

    def build_config(self, X: Array, n_clusters: int, *, is_weighted: bool = False) -> KMeansConfig:
        """Validate the parameters for a fit of the validated matrix `X`."""
        init = InitSpec.from_parameter(self.init)
        metric = self.resolved_metric
        check_sparse_metric(X, metric, self.metric)
        return KMeansConfig(
            n_clusters=n_clusters,
            init=init,
            resources=resolve_resources(self.device, self.working_memory, self.n_threads),
            n_init=init.resolve_n_init(self.n_init, n_auto=10, estimator_name="KMeans"),
            rng=None if init.is_array else check_random_state(self.random_state),
            max_iter=self.max_iter,
            tol=self.tol,
            algorithm=self.algorithm,
            effort=self.effort,
            metric=metric,
            verbose=bool(self.verbose),
            size_constraints=self._build_size_constraints(X, n_clusters, is_weighted),
        )

    def build_sweep_config(self, X: Array, max_clusters: int) -> KMeansConfig:
        """Validate the parameters for `sweep_k` with up to `max_clusters` clusters."""
        if not InitSpec.from_parameter(self.init).is_builtin:
            raise ValueError(
                "init must be 'k-means++' or 'random' in choose_k: each k is initialized from the adjacent k's centers."
            )
        if self.min_size is not None or self.max_size is not None:
            raise ValueError("Size limits (min_size and max_size) are not supported by choose_k: they depend on k.")
        return self.build_config(X, max_clusters)

    def _build_size_constraints(self, X: Array, n_clusters: int, is_weighted: bool) -> SizeConstraints | None:
        """Validate `min_size` and `max_size`. Return None if neither is set or there is one cluster."""
        min_size = None if self.min_size is None else check_integer("min_size", self.min_size, minimum=0)
        max_size = None if self.max_size is None else check_integer("max_size", self.max_size)
        constraints = validate_size_constraints(min_size, max_size, X.shape[0], n_clusters)
        if constraints:
            for option, is_present in {
                "sample_weight": is_weighted,
                "sparse X": isinstance(X, SparseView),
                f"metric={self.metric!r}": self.resolved_metric.p != 2,
                "nan_policy='omit'": self.nan_policy == "omit",
            }.items():
                if is_present:
                    raise ValueError(f"Size limits (min_size and max_size) are not supported with {option}.")
        return constraints if n_clusters > 1 else None


def check_sparse_metric(X: Array, metric: Metric, metric_name: str) -> None:
    """Raise `ValueError` if `X` is sparse and `metric` omits NaN, or is neither Euclidean nor cosine."""
    if metric.omits_nan and isinstance(X, SparseView):
        raise ValueError("nan_policy='omit' is not supported with sparse X; use .toarray(), or nan_policy='raise'.")
    if metric.p != 2 and isinstance(X, SparseView):
        raise ValueError(f"metric={metric_name!r} is not supported with sparse X; use .toarray(), or another metric.")
