"""Over-relaxed Lloyd iterations, which converge in about half as many passes."""

from xpmeans._kmeans.assignment import Assigner
from xpmeans._utils.array_api import Array

STEP_SIZE = 1.8  # the iteration diverges from 2 on


class OverRelaxedAssigner:
    """Labels rows with `assigner`, by centers that have moved `STEP_SIZE` times as far toward the given ones.

    The Lloyd loop is unchanged, so its result is still the means of the last labels.
    """

    has_no_ties = False

    def __init__(self, assigner: Assigner) -> None:
        self._assigner = assigner
        self._centers: Array | None = None

    def assign(self, centers: Array) -> Array:
        """Return (n_samples,) labels. Only those of the first call are the nearest of `centers`."""
        if self._centers is not None:
            centers = centers - self._centers  # the only new array
            centers *= STEP_SIZE
            centers += self._centers
        self._centers = centers
        return self._assigner.assign(centers)
