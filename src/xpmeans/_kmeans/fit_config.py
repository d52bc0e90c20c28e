"""The validated parameters of one k-means fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from xpmeans._backends.metric import EUCLIDEAN, Metric
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.assignment import ALGORITHMS, Algorithm
from xpmeans._kmeans.size_constraints import SizeConstraints
from xpmeans._utils.array_api import Array
from xpmeans._validation.parameters import RandomGenerator, Resources, check_choice, check_integer, check_tol
from xpmeans.exceptions import warn

Effort = Literal["fast", "plain", "refined", "thorough"]
InitMethod = Literal["k-means++", "random"]
InitKind = Literal[InitMethod, "callable", "array"]
NanPolicy = Literal["raise", "omit"]
MetricName = Literal["euclidean", "cosine", "manhattan", "minkowski"]

_EFFORT_NAMES = get_args(Effort)
_INIT_METHODS = get_args(InitMethod)


class InitSpec(NamedTuple):
    """The `init` parameter, classified once."""

    kind: InitKind
    value: Any = None  # the callable or the array; an array is validated later, against the dataset

    @classmethod
    def from_parameter(cls, init: Any) -> InitSpec:
        """Classify `init`. Raise `ValueError` for an unknown method name."""
        if isinstance(init, str):
            method: Any = check_choice("init", init, _INIT_METHODS)
            return cls(method)
        return cls("callable" if callable(init) else "array", init)

    @property
    def is_builtin(self) -> bool:
        """Whether the library seeds the centers, instead of receiving them from the user."""
        return self.kind in _INIT_METHODS

    @property
    def is_array(self) -> bool:
        """Whether the centers are explicit: the fit is then deterministic and keeps their order."""
        return self.kind == "array"

    def resolve_n_init(self, n_init: Any, *, n_auto: int, estimator_name: str) -> int:
        """Validate `n_init` and return the number of runs. "auto" is `n_auto` for "random" or a callable, else 1."""
        if isinstance(n_init, str) and n_init == "auto":
            return n_auto if self.kind in ("random", "callable") else 1
        n_runs = check_integer("n_init, unless it is 'auto',", n_init)
        if n_runs > 1 and self.is_array:
            message = f"Explicit initial center position passed: performing only one init in {estimator_name}"
            warn(f"{message} instead of n_init={n_runs}.", RuntimeWarning)
            return 1
        return n_runs


@dataclass(kw_only=True)
class KMeansConfig:
    """The parameters of a fit, named as in `KMeans`. Validates `algorithm`, `effort`, `max_iter` and `tol`.

    `size_constraints` and `project_centers` apply to the final Lloyd run only, not to the local search before it.
    """

    n_clusters: int
    init: InitSpec
    resources: Resources
    rng: RandomGenerator | None = None  # required unless `init` is an array
    n_init: int = 1
    max_iter: int = 300
    tol: float = 1e-4
    algorithm: Algorithm = "auto"
    effort: Effort = "plain"
    metric: Metric = EUCLIDEAN
    verbose: bool = False
    size_constraints: SizeConstraints | None = None
    project_centers: Callable[[Dataset, Array, Array], Array] | None = None  # a `CenterProjection` given the dataset
    fixed_centers: Array | None = None  # (n_fixed, n_features) NumPy, in the user's units
    max_distinct_values: int = 2**23  # for the optimum of one feature, which takes 60 bytes for each

    @property
    def n_fixed(self) -> int:
        """The number of leading clusters whose centers are fixed."""
        return 0 if self.fixed_centers is None else len(self.fixed_centers)

    @property
    def allows_momentum(self) -> bool:
        """Whether the final run may extrapolate its centers, instead of being Lloyd's algorithm."""
        return self.effort in ("refined", "thorough") and not (self.size_constraints or self.project_centers)

    @property
    def expects_convergence(self) -> bool:
        """Whether a fit that does not converge deserves a warning. A "fast" fit ends on its own budget."""
        return self.tol > 0 and self.effort != "fast"

    def __post_init__(self) -> None:
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        check_choice("effort", self.effort, _EFFORT_NAMES)
        self.max_iter = check_integer("max_iter", self.max_iter)
        self.tol = check_tol(self.tol)
        if self.init.is_array and self.effort == "fast":
            self.rng = np.random.default_rng(0)  # for its sample: a fit from explicit centers is deterministic
        elif self.init.is_array:
            self.effort = "plain"
