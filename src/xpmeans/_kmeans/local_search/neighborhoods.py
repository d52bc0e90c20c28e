"""Approximate assignment for many clusters: a row is compared only with the centers near its current one.

The centers are partitioned into *groups* around fixed pivots. The rows of a group's clusters share one *neighborhood*:
the group's own centers, and those closest to its border. A pass therefore takes a few hundred distances per row for
any n_clusters, and never raises a row's cost. Each group is an ordinary backend, so any device can run it.
"""

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.matrix_views import RowSubsetView
from xpmeans._backends.metric import EUCLIDEAN
from xpmeans._execution.dataset import Dataset
from xpmeans._kmeans.assignment import LloydAssigner, assign_nearest
from xpmeans._kmeans.cluster_stats import compute_row_sq_distances
from xpmeans._kmeans.initialization import sampling
from xpmeans._kmeans.iteration import run_lloyd
from xpmeans._utils.array_api import Array, argsort_labels, move_array, to_numpy
from xpmeans._utils.parallel import split_range
from xpmeans._validation.parameters import RandomGenerator

# The size of a neighborhood. With few features, its distances would take less time than gathering the rows.
MIN_NEIGHBORHOOD_SIZE, MAX_NEIGHBORHOOD_SIZE = 256, 512
NEIGHBORHOOD_VALUES = 2**16
TILE_CENTERS = 32  # a multiple of the CPU kernels' tile widths
MIN_SIZE_RATIO = 8  # of n_clusters to a neighborhood; at 4, a pass over all centers is as fast
MIN_CLUSTERS = 1024  # for any division into subproblems
MIN_GROUP_COUNT = 16
# Smaller groups have more accurate neighborhoods, but each one creates a backend and packs its centers.
MIN_CENTERS_PER_GROUP = 16
MIN_GROUP_WORK = 2**27  # multiply-adds
N_PIVOT_ITERATIONS = 2


def _choose_neighborhood_size(n_features: int) -> int:
    """Return the number of centers in a neighborhood, unless its group has more than half as many."""
    return min(max(MIN_NEIGHBORHOOD_SIZE, NEIGHBORHOOD_VALUES // n_features), MAX_NEIGHBORHOOD_SIZE)


def _count_affordable_groups(backend: Backend, n_clusters: int) -> int:
    """Return how many backends can be set up in a fraction of the time of a pass over all centers."""
    return backend.n_samples * n_clusters * (backend.n_features + 4) // (4 * backend.cost_model.negligible_work)


def is_large_problem(backend: Backend, n_clusters: int) -> bool:
    """Return whether the rows of `backend` are dense and Euclidean, and dividing them into subproblems saves time."""
    if n_clusters < MIN_CLUSTERS or backend.is_sparse or backend.p != 2 or backend.omits_nan:
        return False
    return _count_affordable_groups(backend, n_clusters) >= MIN_GROUP_COUNT


def choose_group_count(backend: Backend, n_clusters: int) -> int:
    """Return the number of groups for the rows of `backend`, or 0 if comparing them with all centers is as fast."""
    size = _choose_neighborhood_size(backend.n_features)
    if n_clusters < MIN_SIZE_RATIO * size or not is_large_problem(backend, n_clusters):
        return 0
    count = max(
        MIN_GROUP_COUNT, 4 * n_clusters // size, backend.n_samples * size * (backend.n_features + 4) // MIN_GROUP_WORK
    )
    return min(count, n_clusters // MIN_CENTERS_PER_GROUP, _count_affordable_groups(backend, n_clusters))


class NeighborhoodAssigner:
    """An `Assigner` whose labels are exact only within each row's neighborhood. `backend` must not be sharded.

    centers : (n_clusters, n_features), from which the pivots are derived.
    labels : (n_samples,) the rows' current labels under `centers`. With None, the first pass assigns each row to the
        neighborhood of its nearest pivot.
    """

    has_no_ties = False

    def __init__(
        self, dataset: Dataset, backend: Backend, centers: Array, labels: Array | None, rng: RandomGenerator
    ) -> None:
        self._dataset = dataset
        self._backend = backend
        n_clusters = centers.shape[0]
        self._n_groups = choose_group_count(backend, n_clusters)
        indices = backend.to_device_indices(sampling.draw_stratified_indices(self._n_groups, n_clusters, rng))
        center_backend = self._build_center_backend(centers)
        pivots = backend.xp.take(centers, indices, axis=0)
        grouping = run_lloyd(center_backend, LloydAssigner(center_backend), pivots, max_iter=N_PIVOT_ITERATIONS, tol=0)
        self._pivots = grouping.centers
        self._center_groups = to_numpy(assign_nearest(center_backend, self._pivots))
        self._row_groups = (
            to_numpy(assign_nearest(backend, self._pivots)) if labels is None else self._center_groups[to_numpy(labels)]
        )

    def assign(self, centers: Array) -> Array:
        """Return (n_samples,) labels. A row's neighborhood includes the center that it had in the previous call."""
        backend = self._backend
        neighborhoods = self._update_neighborhoods(centers)
        sizes = np.bincount(self._row_groups, minlength=self._n_groups)
        rows_by_group = np.split(argsort_labels(self._row_groups, self._n_groups, np), np.cumsum(sizes[:-1]))
        labels = np.empty(backend.n_samples, np.int32)

        def assign_group(group: int) -> None:
            rows = rows_by_group[group]
            view = RowSubsetView(backend.X, backend.to_device_indices(rows))
            group_backend = self._dataset.build_backend_for(view, None, backend.working_memory // 2)
            candidates = backend.xp.take(centers, backend.to_device_indices(neighborhoods[group]), axis=0)
            labels[rows] = neighborhoods[group][to_numpy(assign_nearest(group_backend, candidates))]

        largest_first = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        backend.executor.run_tasks(assign_group, largest_first.tolist())
        self._row_groups = self._center_groups[labels]
        return move_array(labels, backend.xp, backend.device)

    def _build_center_backend(self, centers: Array) -> Backend:
        """Return a backend whose rows are the `centers`."""
        rows = self._dataset.unscale_centers(centers)
        return self._dataset.build_backend_for(rows, None, self._backend.working_memory // 2)

    def _update_neighborhoods(self, centers: Array) -> list[Array]:
        """Regroup the `centers`, and return each group's neighborhood as ascending NumPy indices.

        A center's rank for a group is its distance to that group's pivot minus that to its own. The distance alone
        would favor the centers near the mean of the data for every group.
        """
        backend = self._backend
        dataset = self._dataset
        center_backend = self._build_center_backend(centers)
        center_groups = assign_nearest(center_backend, self._pivots)
        own_sq_dist = to_numpy(compute_row_sq_distances(center_backend, self._pivots, center_groups))
        own_distances = np.sqrt(own_sq_dist) / backend.scaling.scale
        min_size = _choose_neighborhood_size(backend.n_features)
        previous_groups = self._center_groups
        self._center_groups = to_numpy(center_groups)

        def select_neighborhood(item: tuple[int, Array]) -> Array:
            group, distances = item
            members = np.flatnonzero(previous_groups == group)
            margins = distances - own_distances
            margins[members] = -np.inf
            size = min(len(margins), max(min_size, 2 * len(members)) // TILE_CENTERS * TILE_CENTERS)
            return np.sort(np.argpartition(margins, size - 1)[:size]).astype(np.int32)

        neighborhoods = []
        pivots = dataset.unscale_centers(self._pivots)
        for batch in split_range(self._n_groups, max(32, backend.n_features // 2)):  # as large as the centers, or less
            pairwise = center_backend.create_pairwise_distances(EUCLIDEAN, dataset.result_dtype, pivots[batch, :])
            distances = to_numpy(pairwise.compute_matrix(center_backend.X, dataset.result_dtype))
            neighborhoods += backend.executor.run_tasks(select_neighborhood, list(enumerate(distances, batch.start)))
        return neighborhoods
