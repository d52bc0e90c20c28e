"""Elkan's and the Yinyang algorithm, which differ only in how many centers share a lower bound.

Both use the simplified forms of Newling and Fleuret (ICML 2016): no center-to-center tests, and no local filter
within a group, whose branches cost more than the distances they save.
"""

from xpmeans._backends.base import Backend
from xpmeans._backends.types import CenterGroups
from xpmeans._kmeans.assignment.bounds import BoundedAssigner
from xpmeans._utils.array_api import Array, Namespace
from xpmeans._utils.row_batches import map_row_batches, split_rows_into_batches

MAX_POINTS_PER_AXIS = 512


def create_elkan_assigner(backend: Backend, n_clusters: int, expected_n_iter: int = 1) -> GroupedAssigner:
    """Keep a lower bound per row and center (Elkan, ICML 2003), or per smallest group that memory allows.

    Uses 4 bytes per row and center. Computes the fewest distances, but is slower than Lloyd with few features, where
    updating a bound costs as much as the distance.
    """
    return GroupedAssigner(backend, n_clusters, 1, expected_n_iter)


def create_yinyang_assigner(backend: Backend, n_clusters: int, expected_n_iter: int = 1) -> GroupedAssigner:
    """Keep a lower bound per row and group of neighboring centers (Ding et al., ICML 2015).

    Uses 4 bytes per row and group. Slower than Lloyd with few centers or very few iterations.
    """
    # The more a distance costs, the smaller the group for which a bound saves time.
    group_size = 8 if backend.n_features >= 192 else 16 if backend.n_features >= 48 else 32
    return GroupedAssigner(backend, n_clusters, group_size, expected_n_iter)


class GroupedAssigner(BoundedAssigner):
    """Keeps a lower bound per row and group of `group_size` centers. The backend may enlarge the groups."""

    def __init__(self, backend: Backend, n_clusters: int, group_size: int, expected_n_iter: int = 1) -> None:
        super().__init__(backend, expected_n_iter)
        self._group_size = backend.choose_group_size(n_clusters, group_size)
        # A single enlarged group is Hamerly's algorithm.
        self._needs_groups = self._group_size < n_clusters or n_clusters <= group_size == self._group_size

    def _choose_groups(self, previous_centers: Array, centers: Array) -> CenterGroups | None:
        if not self._needs_groups:
            return None
        shifts = self._backend.compute_center_shifts(previous_centers, centers)
        return group_similar_centers(self._backend, centers, shifts, self._group_size)


def group_similar_centers(backend: Backend, centers: Array, shifts: Array, group_size: int) -> CenterGroups:
    """Partition `centers` into full groups of similar centers by recursive median splits.

    A group's bound decreases by its largest shift, so the first splits are by `shifts`, (n_clusters,). The others are
    spatial, so that most groups are far from any given row.
    """
    xp = backend.xp
    n_clusters = centers.shape[0]
    segment_size = max(group_size, 1 << (n_clusters - 1).bit_length())
    positions = order = backend.arange(segment_size)
    scale = backend.scaling.bound_scale * 2.0**-40
    points = None
    n_splits_by_shift = min(3, backend.n_features // 64)  # with few features, spatial splits prune more
    while segment_size > group_size > 1:
        # Padding sorts last, so that only the last group is incomplete.
        n_padded = -(-n_clusters // segment_size) * segment_size
        members = order[:n_padded] % n_clusters
        if n_splits_by_shift > 0:
            keys = xp.take(shifts, members)
        else:
            if points is None:
                points = map_row_batches(lambda batch: xp.astype((batch - centers[0, :]) * scale, xp.float32), centers)
            keys = _project_on_principal_axis(points, xp.reshape(members, (-1, segment_size)), xp)
        keys = xp.where(positions[:n_padded] < n_clusters, xp.reshape(keys, (-1,)), xp.full_like(shifts[:1], xp.inf))
        permutation = xp.argsort(xp.reshape(keys, (-1, segment_size)), axis=1, stable=True)
        order = xp.take(order, xp.reshape(permutation + positions[:n_padded:segment_size][:, None], (-1,)))
        segment_size //= 2
        n_splits_by_shift -= 1
    n_groups = -(-n_clusters // group_size)
    members = xp.minimum(order[: n_groups * group_size], xp.full_like(order[:1], n_clusters))
    group_indices = xp.argsort(order[:n_clusters]) // group_size
    return CenterGroups(
        xp.astype(xp.reshape(members, (n_groups, group_size)), xp.int32), xp.astype(group_indices, xp.int32)
    )


def _project_on_principal_axis(points: Array, members: Array, xp: Namespace) -> Array:
    """Project the `points` at `members` (n_segments, segment_size) on about the principal axis of their segment."""
    n_features = points.shape[1]

    def take_points(indices: Array) -> Array:
        return xp.reshape(xp.take(points, xp.reshape(indices, (-1,)), axis=0), (*indices.shape, n_features))

    def project_segments(indices: Array) -> Array:
        sample = take_points(indices[:, :: max(1, indices.shape[1] // MAX_POINTS_PER_AXIS)])
        sample = sample - xp.mean(sample, axis=1, keepdims=True)
        axes = xp.matrix_transpose(sample) @ (sample @ xp.matrix_transpose(sample[:, :1, :]))  # one power iteration
        parts = split_rows_into_batches((indices.shape[1], indices.shape[0], n_features))
        return xp.concat([take_points(indices[:, part]) @ axes for part in parts], axis=1)

    batches = split_rows_into_batches((*members.shape, n_features))
    return xp.concat([project_segments(members[batch, :]) for batch in batches])
