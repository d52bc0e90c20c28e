"""The interface between the k-means algorithms and the kernels. Its docstrings are every backend's contract.

Conventions for all methods:

- Centers, squared distances and costs are in scaled units (see `Scaling`) and have dtype `compute_dtype`. Bounds are
  float32 in bound units. Labels are int32. Arrays are on the rows' device unless stated otherwise.
- `chunk` is a slice of the rows. Per-row arguments such as `labels` cover all `n_samples` rows, not only the chunk.
- With `chunk`, `rows` (n_rows,) holds ascending indices relative to `chunk.start`, and None selects the whole chunk.
- `packed` is a result of the same backend's `pack_centers`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsInt

from xpmeans._backends.cost_model import CostModel
from xpmeans._backends.executor import BlockAccumulator, ChunkExecutor, ShardExecutor
from xpmeans._backends.iteration_runner import IterationRunner
from xpmeans._backends.metric import Metric
from xpmeans._backends.momentum import extrapolate_centers
from xpmeans._backends.row_source import RowSource
from xpmeans._backends.types import (
    Assignment,
    CenterGroups,
    CenterShift,
    CenterUpdate,
    ChildClusters,
    HartiganResult,
    SeedingPotential,
    SwapResult,
    TwoMeansOptions,
)
from xpmeans._utils.array_api import Array, DType

if TYPE_CHECKING:
    from xpmeans._backends.array_api.minibatch import RunningMeans
    from xpmeans._backends.array_api.neighbors import NeighborSearch
    from xpmeans._backends.array_api.pairwise import PairwiseDistances


class Backend(RowSource, ABC):
    """The kernels of Lloyd's algorithm and k-means++ on one shard's rows. They see no random state."""

    # A backend's own copy of the rows, such as a quantized one. A shard passes it on to its next backend instance.
    row_cache: Any = None

    # Collaborators. One that refers to the backend is created on each access: a reference cycle would keep a shard's
    # rows in memory until the next garbage collection.

    @cached_property
    def executor(self) -> ChunkExecutor:
        """Runs tasks over chunks of these rows."""
        return ChunkExecutor(self)

    @cached_property
    def cost_model(self) -> CostModel:
        return CostModel.from_rows(self)

    @property
    def shards(self) -> ShardExecutor:
        """Runs tasks on every shard. Code that must also work on sharded input reaches the rows only through it."""
        return ShardExecutor(self)

    @property
    @abstractmethod
    def local_search(self) -> LocalSearchKernels: ...

    @property
    def euclidean_backend(self) -> Backend:
        """A backend for the same rows with p = 2."""
        return self

    # Label assignment

    @abstractmethod
    def choose_group_size(self, n_clusters: int, preferred_size: int) -> int:
        """Return the number of centers that share a lower bound.

        It is `preferred_size`, a power of two, doubled until the bounds fit in the cost model's memory.
        """

    @abstractmethod
    def pack_centers(self, centers: Array, groups: CenterGroups | None = None) -> Any:
        """Convert `centers` (n_clusters, n_features) to this backend's layout. The result is opaque to callers.

        It is the `packed` argument of `assign_labels`, `compute_candidate_gains` and `add_center`.
        """

    def cache_rows(self, n_clusters: int, n_passes: int) -> None:
        """Fill `row_cache` if that speeds up about `n_passes` passes against `n_clusters` centers."""

    def pack_initial_centers(self, centers: Array) -> Any:
        """Like `pack_centers`, but only for `assign_labels` and as the `packed` of later passes."""
        return self.pack_centers(centers)

    @abstractmethod
    def repack_centers(self, packed: Any, centers: Array) -> Any:
        """Return `pack_centers(centers)`. May overwrite and reuse the arrays of `packed`, an earlier result."""

    @abstractmethod
    def repack_centers_with_shift(
        self, packed: Any, previous_centers: Array, centers: Array, groups: CenterGroups | None
    ) -> tuple[Any, CenterShift]:
        """Return `pack_centers(centers, groups)`, and the shift from `previous_centers` to `centers`.

        Both are (n_clusters, n_features). `packed` is None, or holds `previous_centers` and may be overwritten. All
        calls for one `packed` must pass the same `groups`. Without `groups`, all centers form one group.
        """

    @abstractmethod
    def compute_center_shifts(self, previous_centers: Array, centers: Array) -> Array:
        """Return an upper bound on each center's distance from its previous position: (n_clusters,) in bound units."""

    @abstractmethod
    def assign_labels(self, chunk: slice, packed: Any, assignment: Assignment, rows: Array | None = None) -> Any:
        """Write each selected row's exact nearest center to `assignment.labels`, and its bounds if there are any.

        Exact means according to direct differences in float64, with ties broken toward the lowest index.

        `rows` is a result of pruning, so a backend may process the chunk's other rows too. If `packed` has no
        groups, there is one lower bound per row and its old value is ignored. With groups, a backend may rely on
        the existing bounds.

        The result is truthy only if the backend has verified that no row has a tie. Its truth value is valid until
        the next `pack_centers`.
        """

    def is_pruning_faster(self, packed: Any, assignment: Assignment, shift: CenterShift) -> bool:
        """Return whether `reassign_active_rows` is likely to be faster than `assign_labels` on all rows.

        A backend that can return False must not rely on the existing bounds in `assign_labels` without `rows`.
        """
        return True

    @abstractmethod
    def reassign_active_rows(self, chunk: slice, packed: Any, assignment: Assignment, shift: CenterShift) -> Any:
        """Loosen the bounds by `shift`, and return the result of `assign_labels` on the rows that are not pruned."""

    # Distances

    @abstractmethod
    def compute_assigned_distances(self, chunk: slice, centers: Array, labels: Array) -> Array:
        """Return each row's squared distance to `centers[label]`, from direct differences: (n_chunk_rows,).

        `centers` is (n_clusters, n_features), and `labels` is (n_samples,).
        """

    @abstractmethod
    def create_neighbor_search(self, centers: Array) -> NeighborSearch:
        """Create the search for several nearest neighbors between the rows and `centers` (n_clusters, n_features)."""

    @abstractmethod
    def select_smallest(self, values: Array, count: int) -> Array:
        """Return the first `count` columns of the stable argsort of each row of the finite matrix `values`."""

    @abstractmethod
    def create_pairwise_distances(self, metric: Metric, dtype: DType, X: Array | None = None) -> PairwiseDistances:
        """Create the pairwise distance operations for the matrix `X`, which is in input units.

        `X` (n_rows, n_features) must be within the range of `scaling`. It defaults to the matrix under this
        backend's views. A backend may compute in float32 if `dtype` is float32.
        """

    # Cluster statistics. They have shape (n_clusters, FIRST_SUM_COLUMN + n_features); `types` defines the columns.

    @abstractmethod
    def accumulate_cluster_stats(
        self,
        chunk: slice,
        shift_points: Array,
        labels: Array,
        rows: Array | None = None,
        old_labels: Array | None = None,
    ) -> Array:
        """Return the cluster statistics of `rows` under `labels`, minus those under `old_labels` if it is given.

        shift_points : (n_clusters, n_features), the points from which each cluster's deviations are taken.
        labels : (n_samples,).
        old_labels : (n_rows,), one for each entry of `rows`.

        The result is a new array. Rows of zero weight contribute nothing, not even to the count.
        """

    @abstractmethod
    def accumulate_selected_cluster_stats(
        self, chunk: slice, shift_points: Array, labels: Array, is_selected: Array
    ) -> Array:
        """Like `accumulate_cluster_stats`, for only the clusters where `is_selected` (n_clusters,) bool is true."""

    @abstractmethod
    def accumulate_cluster_costs(self, chunk: slice, centers: Array, labels: Array) -> Array:
        """Like `accumulate_cluster_stats` around `centers`, but may omit the sums from `FIRST_SUM_COLUMN` on."""

    @abstractmethod
    def accumulate_reassigned_rows(
        self, chunk: slice, shift_points: Array, labels: Array, accumulated: Assignment, stats: Array
    ) -> tuple[Array, SupportsInt]:
        """Update `stats` and `accumulated.labels` for the rows where `labels` differs from `accumulated.labels`.

        `stats` are the cluster statistics of `accumulated.labels` around `shift_points` (n_clusters, n_features), and
        may be overwritten. `chunk` is `all_rows`; if `is_streamed`, it may be each chunk of `map_chunks` in turn.
        With `cost_model.updates_stats_in_place`, an accumulated label of -1 means that the row is in no cluster yet.

        Returns the updated statistics and the number of reassigned rows, which may be a scalar on the device.
        """

    def create_block_accumulator(self, n_clusters: int) -> BlockAccumulator | None:
        """Return an alternative to `accumulate_reassigned_rows` that runs in the assignment's tasks, if faster."""
        return None

    @abstractmethod
    def update_centers(self, stats: Array, shift_points: Array, previous_centers: Array) -> CenterUpdate:
        """Compute each cluster's mean from the cluster statistics `stats`, which are relative to `shift_points`.

        `shift_points` and `previous_centers` are (n_clusters, n_features). An empty cluster keeps its previous center.
        """

    def extrapolate_centers(self, means: Array, previous_means: Array, centers: Array) -> Array:
        """Return the result of `momentum.extrapolate_centers`."""
        return extrapolate_centers(self, means, previous_means, centers)

    @abstractmethod
    def create_iteration_runner(self, n_clusters: int) -> IterationRunner | None:
        """Return a runner that queues several iterations without waiting for the device, or None if unsupported."""

    @abstractmethod
    def create_running_means(self, centers: Array) -> RunningMeans:
        """Create the mini-batch center state, starting from `centers` (n_clusters, n_features)."""

    # k-means++

    @abstractmethod
    def create_potential(self) -> SeedingPotential:
        """Create the potential before the first center, under which `sample_candidates` samples by weight alone."""

    @abstractmethod
    def compute_block_sums(self, sq_dist: Array, chunk: slice) -> Array:
        """Return the weighted sums (n_blocks,) of `sq_dist` (n_samples,) over the chunk's blocks.

        Each block has `SAMPLING_BLOCK_ROWS` rows, except possibly the last.
        """

    @abstractmethod
    def sample_candidates(self, potential: SeedingPotential, quantiles: Array) -> Array:
        """Sample row indices (n_draws,) in proportion to `weights * potential.sq_dist`, by inverting its CDF.

        `quantiles` (n_draws,) is a NumPy array of values in [0, 1). The total cost must be positive. A row of zero cost
        is never returned.
        """

    @abstractmethod
    def sample_by_score(self, scores: Array, quantiles: Array) -> Array | None:
        """Like `sample_candidates`, in proportion to non-negative `scores` (n_items,); index 0 if all are zero.

        Returns None if the backend has no kernel for it.
        """

    @abstractmethod
    def compute_candidate_gains(self, chunk: slice, packed: Any, potential: SeedingPotential) -> Array:
        """Return how much each candidate in `packed` would reduce the chunk's weighted cost: (n_candidates,).

        The candidates must be rows of `X`. Each row's term is accurate to 2% of its current cost, which is enough to
        choose a candidate in greedy k-means++. May write to `potential.candidate_masks`.
        """

    @abstractmethod
    def add_center(self, chunk: slice, packed: Any, candidate: int | None, potential: SeedingPotential) -> Array:
        """Update `potential` within `chunk` for a new center, and return the chunk's new weighted cost (a scalar).

        The new center has index `candidate` in the `packed` of the last `compute_candidate_gains` call. With
        `candidate=None`, `packed` holds one center, which becomes the first. `chunk` must start at a multiple of
        `SAMPLING_BLOCK_ROWS`.
        """


class LocalSearchKernels(ABC):
    """Kernels that solve a whole small problem on a backend's rows. Only these see `max_iter` and random draws."""

    @abstractmethod
    def run_swap_trials(
        self, labels: Array, n_clusters: int, removed_clusters: Array, new_center_rows: Array
    ) -> SwapResult:
        """Return a partition whose cost is at most that of `labels` (n_samples,). Copies all rows, so use it on few.

        First, Hartigan's single-row moves run while they reduce the cost. Then trial i removes cluster
        `removed_clusters[i]`, restarts it at row `new_center_rows[i]`, and repeats the moves. Both are (n_trials,)
        indices. A backend accepts every trial that reduces the cost, or the best trial of each batch.
        """

    @abstractmethod
    def assign_two_centers(self, rows: Array, centers: Array) -> tuple[Array, Array]:
        """Assign `rows` (n_rows,), which are indices into all rows, to the exact nearest of `centers` (2, n_features).

        Returns a bool mask (n_rows,) of the rows assigned to the second center, and the squared distances (n_rows,).
        """

    def can_select_seeds(self, n_candidates: int) -> bool:
        """Return whether `select_seeds` is implemented, and the fastest way to evaluate `n_candidates` in total."""
        return False

    def select_seeds(self, quantiles: Array) -> Array:
        """Return the row indices of greedy k-means++: `n_clusters`, or fewer if they leave a cost of zero.

        `quantiles` (n_clusters, n_local_trials) is a NumPy array of values in [0, 1), one per candidate. The first
        seed has a single candidate, from the last value of its row.
        """
        raise NotImplementedError

    def split_clusters(
        self, centers: Array, labels: Array, clusters: Array, draw_quantiles: Callable[[int], Array], n_iter: int
    ) -> ChildClusters | None:
        """Run `n_iter` iterations of 2-means in each of `clusters`, or return None to have the caller run them.

        Each starts from the hyperplane through the cluster's mean, normal to the row at a quantile of its cumulative
        cost. `clusters` (n_selected,) are NumPy indices into `centers` (n_clusters, n_features), and `labels` is
        (n_samples,). `draw_quantiles(n_selected)` returns a NumPy array of random values in [0, 1).
        """
        return None

    def find_center_neighbors(self, centers: Array) -> tuple[Array, Array] | None:
        """Return each center's nearest other center and its squared distance, or None to have the caller find them.

        `centers` is (n_clusters, n_features), and both results are (n_clusters,) NumPy arrays.
        """
        return None

    def run_hartigan(self, seed_rows: Array, n_clusters: int) -> HartiganResult | None:
        """Fit `n_clusters` centers with Hartigan's method, or return None to have the caller use another method.

        `seed_rows` (n_seeds,) are the indices of at least `n_clusters` distinct rows of positive weight. Each starts a
        cluster, and clusters are merged until `n_clusters` remain. Only backends with a kernel for it implement it.
        """
        return None

    def fit_two_means(self, rows: Array, parent_center: Array, options: TwoMeansOptions) -> Array | None:
        """Fit two centers (2, n_features) to a few rows, or return None to have the caller run the generic loop.

        `rows` (n_rows,) are indices into all rows, and lie around `parent_center` (n_features,). Backends implement
        this where Python's overhead would exceed the computation.
        """
        return None
