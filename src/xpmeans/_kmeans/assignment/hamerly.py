"""Hamerly's algorithm."""

from xpmeans._kmeans.assignment.bounds import BoundedAssigner
from xpmeans._utils.array_api import Array


class HamerlyAssigner(BoundedAssigner):
    """Prunes a row by one lower bound, or by half the distance between centers (Hamerly, SDM 2010).

    Uses 12 bytes per row. Slower than Lloyd if some center has a large shift in every iteration, as with many centers.
    """

    def _choose_groups(self, previous_centers: Array, centers: Array) -> None:
        return None
