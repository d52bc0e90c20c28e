"""Bisecting k-means (Steinbach, Karypis and Kumar, 2000): recursive 2-means splits."""

import heapq
import itertools
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.metric import Metric
from xpmeans._backends.sharded import ShardedMatrix
from xpmeans._execution.dataset import Dataset
from xpmeans._execution.runner import run_task
from xpmeans._kmeans.bisection import (
    Bisection,
    Leaf,
    assign_two_centers,
    bisect_leaves,
    refine_split,
    select_leaf_rows,
    take_weights,
)
from xpmeans._kmeans.center_update import create_cluster_stats
from xpmeans._kmeans.cluster_stats import summarize_clusters
from xpmeans._kmeans.finalize import argsort_clusters
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.fitting import Result, build_result
from xpmeans._kmeans.inference import CENTERS_ATTRIBUTE, map_over_blocks
from xpmeans._kmeans.initialization.tails import MIN_TAIL_INERTIA_FRACTION, find_tail_rows, has_heavy_tail
from xpmeans._utils.array_api import Array, to_numpy
from xpmeans._utils.progress import NO_LISTENER, Progress, StepListener
from xpmeans._validation.arrays import check_enough_rows, check_matrix
from xpmeans._validation.parameters import Resources

BisectingStrategy = Literal["biggest_inertia", "largest_cluster"]

MIN_BATCH_PRIORITY_RATIO = 0.5  # a child has about half the score of its parent
MAX_TAIL_GROUPS = 8  # that are examined per split, from the farthest
MAX_GROUP_COST_RATIO = 0.25  # of a compact group's cost around its farthest row to its cost in the split


class BisectingConfig(NamedTuple):
    """The validated parameters of `BisectingKMeans`."""

    n_clusters: int
    strategy: BisectingStrategy
    two_means: KMeansConfig  # of each split


class BisectingTree(NamedTuple):
    """Split `i` routes a row to the nearer of nodes `2i` and `2i + 1`. Split 0 is the root."""

    centers: Array  # (2 * n_splits, n_features) NumPy, in the user's units
    children: Array  # (n_splits, 2) NumPy: the index of the node's split, or ~label for a leaf


class Split(NamedTuple):
    """A bisection that is not yet part of the tree."""

    bisection: Bisection
    children: list[Leaf]


class DividedGroup(NamedTuple):
    """A distant group of rows that a split divides between its children."""

    centers: Array  # (2, n_features): initial centers of a split that isolates the group
    cost: float  # of the part with the lower cost


class PartialTree(NamedTuple):
    """A tree whose leaves have no labels yet."""

    leaves: list[Leaf]  # whose keys are their node indices
    split_centers: list[Array]  # each (2, n_features), in the user's units
    children: list[int]  # as in `BisectingTree`, flattened
    inertia: float
    divided_cost: float  # the largest `DividedGroup.cost`


def fit_bisecting(
    X: Array, config: BisectingConfig, sample_weight: Any, listener: StepListener = NO_LISTENER
) -> tuple[Result, BisectingTree]:
    """Cluster the validated matrix `X`. Also return the tree that `predict_with_tree` needs."""
    k = config.n_clusters
    check_enough_rows(X, k)
    two_means = config.two_means
    progress = Progress(enabled=two_means.verbose, listener=listener)

    def fit_dataset(dataset: Dataset) -> tuple[Result, BisectingTree]:
        backend = dataset.build_backend()
        dataset.check_nonzero_rows(backend)
        tree = _build_best_tree(dataset, backend, config, progress)
        return _label_tree(dataset, backend, tree, None if listener.has_stopped_any_run else k)

    with closing(progress):
        return run_task(fit_dataset, X, sample_weight, 2, two_means.resources, two_means.rng, two_means.metric)


def _label_tree(
    dataset: Dataset, backend: Backend, partial_tree: PartialTree, n_clusters: int | None = None
) -> tuple[Result, BisectingTree]:
    """Number the leaves by weight, and return the result of the fit. By default, it has one cluster per leaf."""
    xp = backend.xp
    leaves, split_centers, children, *_ = partial_tree
    k = n_clusters or len(leaves)
    # With fewer distinct rows than clusters, the remaining clusters stay empty.
    centers = xp.concat([leaves[min(i, len(leaves) - 1)].center for i in range(k)])
    labels = _build_labels(backend, [leaf.row_indices for leaf in leaves], range(len(leaves)))
    centers = create_cluster_stats(backend, labels, k).compute_centers(centers).centers
    rounded_centers = dataset.round_centers(centers)
    summary = summarize_clusters(backend, rounded_centers, labels)
    order = backend.to_device_indices(argsort_clusters(backend, rounded_centers, summary.weights))
    label_map = xp.astype(xp.argsort(order), xp.int32)
    for leaf, label in zip(leaves if split_centers else (), to_numpy(label_map).tolist(), strict=False):
        children[leaf.key] = ~label
    node_centers = to_numpy(xp.concat(split_centers or [dataset.unscale_centers(centers[:0, :])]))
    tree = BisectingTree(node_centers, np.array(children, int).reshape(-1, 2))
    centers = xp.take(centers, order, axis=0)
    labels = dataset.export_labels(xp.take(label_map, labels))
    return build_result(dataset, centers, labels, summary.inertia, k - len(leaves)), tree


def predict_with_tree(tree: BisectingTree, X: Array, centers: Array, resources: Resources, metric: Metric) -> Array:
    """Return the label of the leaf that each row reaches, (n_samples,) int32."""
    if isinstance(X, ShardedMatrix):
        return map_over_blocks(partial(predict_with_tree, tree), X, np.empty(0, np.int32), centers, resources, metric)

    def label_dataset(dataset: Dataset) -> Array:
        _, labels = _traverse_tree(dataset, tree, dataset.check_centers(centers, CENTERS_ATTRIBUTE))
        return dataset.export_labels(labels)

    return run_task(label_dataset, X, None, centers.shape[0], resources, metric=metric)


def compute_tree_inertia(
    X: Array, tree: BisectingTree, centers: Array, sample_weight: Any, resources: Resources, metric: Metric
) -> float:
    """Return the inertia of `X` against the `centers` of the leaves that its rows reach."""
    X = check_matrix(X.source) if isinstance(X, ShardedMatrix) else X  # loads it, as a fit does

    def score_dataset(dataset: Dataset) -> float:
        leaf_centers = dataset.check_centers(centers, CENTERS_ATTRIBUTE)
        backend, labels = _traverse_tree(dataset, tree, leaf_centers)
        return float(
            dataset.unscale_costs([summarize_clusters(backend, dataset.scale_centers(leaf_centers), labels).inertia])[0]
        )

    return run_task(score_dataset, X, sample_weight, centers.shape[0], resources, metric=metric)


def _traverse_tree(dataset: Dataset, tree: BisectingTree, leaf_centers: Array) -> tuple[Backend, Array]:
    """Create the backend of `dataset` and route every row to a leaf. Return the backend and the labels."""
    has_splits = len(tree.children) > 0
    node_centers = dataset.check_second_matrix(tree.centers, CENTERS_ATTRIBUTE) if has_splits else leaf_centers
    backend = dataset.build_backend()
    node_centers = dataset.scale_centers(node_centers)
    stack = [(0 if has_splits else ~0, backend.arange(backend.n_samples))]
    leaf_rows = []
    leaf_labels = []
    while stack:
        split_index, indices = stack.pop()
        if split_index < 0:
            leaf_rows.append(indices)
            leaf_labels.append(~split_index)
        elif indices.shape[0]:
            child_centers = node_centers[2 * split_index : 2 * split_index + 2, :]
            is_second = assign_two_centers(dataset, backend, indices, child_centers)[0]
            stack += zip(tree.children[split_index].tolist(), (indices[~is_second], indices[is_second]), strict=True)
    return backend, _build_labels(backend, leaf_rows, leaf_labels)


def _build_best_tree(dataset: Dataset, backend: Backend, config: BisectingConfig, progress: Progress) -> PartialTree:
    """Build the tree. If a split divided a distant group, also build one that isolates it first, and keep the better.

    The split with the lowest inertia may divide such a group, and each part then needs a leaf of its own.
    """
    tree = _build_tree(dataset, backend, config, progress, isolate_groups=False)
    if progress.listener.has_stopped_run or progress.listener.has_stopped_fit:
        return tree
    if config.strategy == "biggest_inertia" and tree.divided_cost > MIN_TAIL_INERTIA_FRACTION * tree.inertia:
        alternative = _build_tree(dataset, backend, config, progress, isolate_groups=True)
        return alternative if alternative.inertia < tree.inertia else tree
    return tree


def _build_tree(
    dataset: Dataset, backend: Backend, config: BisectingConfig, progress: Progress, *, isolate_groups: bool
) -> PartialTree:
    """Split up to `n_clusters - 1` times. With `isolate_groups`, replace each split that divides a distant group."""
    heap = [Leaf(0.0, 0, backend.arange(backend.n_samples), backend.get_scaled_rows(slice(0, 1)))]
    cache = _SplitCache(dataset, backend, config)
    node_indices = {0: -1}  # by leaf key
    unsplittable: list[Leaf] = []
    split_centers: list[Array] = []
    children: list[int] = []
    divided_cost = 0.0

    def get_tree() -> PartialTree:
        leaves = [leaf._replace(key=node_indices[leaf.key]) for leaf in heap + unsplittable]
        return PartialTree(leaves, split_centers, children.copy(), sum(leaf.cost for leaf in leaves), divided_cost)

    progress.start_stage("Bisecting", config.n_clusters - 1, "split")
    while heap and (n_remaining := config.n_clusters - len(heap) - len(unsplittable)) > 0:
        progress.start_step()
        split = cache.pop_split(heap, n_remaining)
        leaf = heapq.heappop(heap)
        if split is None:
            unsplittable.append(leaf)
            continue
        bisection, new_leaves = split
        if split_centers:
            children[node_indices[leaf.key]] = len(split_centers)
        has_tail = any(child.tail_costs is not None for child in new_leaves)
        if has_tail and (group := _find_divided_group(dataset, backend, leaf, bisection)):
            divided_cost = max(divided_cost, group.cost)
            if isolate_groups:
                leaf_backend = select_leaf_rows(dataset, backend, leaf)
                bisection = refine_split(dataset, leaf_backend, group.centers, config.two_means.max_iter) or bisection
                new_leaves = cache.assign_keys(_create_children(backend, leaf, bisection, config.strategy))
        for child in new_leaves:
            heapq.heappush(heap, child)
            node_indices[child.key] = len(children)
            children.append(0)
        split_centers.append(dataset.unscale_centers(bisection.centers))
        progress.advance()
        if progress.finish_step(lambda: _label_tree(dataset, backend, get_tree())):
            break
    progress.finish_stage()
    return get_tree()


class _SplitCache:
    """Computes splits before their turn, so that the threads have many leaves to work on."""

    def __init__(self, dataset: Dataset, backend: Backend, config: BisectingConfig) -> None:
        self._dataset = dataset
        self._backend = backend
        self._config = config
        self._splits: dict[int, Split | None] = {}  # by leaf key
        self._keys = itertools.count(1)

    def assign_keys(self, leaves: list[Leaf]) -> list[Leaf]:
        """Return `leaves` with new keys."""
        return [leaf._replace(key=next(self._keys)) for leaf in leaves]

    def pop_split(self, heap: list[Leaf], n_remaining: int) -> Split | None:
        """Return the split of the first leaf of `heap`, or None if it has none. `n_remaining` splits are left to do."""
        if heap[0].key not in self._splits:
            leaves = self._predict_next_leaves(heap, n_remaining)
            if heap[0].key:
                splits = _split_leaves(self._dataset, self._backend, leaves, self._config)
            else:
                splits = [_split_root(self._dataset, self._backend, heap[0], self._config)]
            for leaf, split in zip(leaves, splits, strict=True):
                self._splits[leaf.key] = split and Split(split.bisection, self.assign_keys(split.children))
        return self._splits.pop(heap[0].key)

    def _predict_next_leaves(self, heap: list[Leaf], n_remaining: int) -> list[Leaf]:
        """Return the leaves without a split that will very likely need one, including children of the cached splits."""
        threshold = heap[0].priority * MIN_BATCH_PRIORITY_RATIO
        queue = heap.copy()
        leaves: list[Leaf] = []
        n_cached_rows = sum(split.bisection.row_costs.shape[0] for split in self._splits.values() if split)
        while queue and queue[0].priority <= threshold and n_remaining > 0:
            leaf = heapq.heappop(queue)
            n_remaining -= 1
            if leaf.key not in self._splits:
                n_cached_rows += leaf.row_indices.shape[0]
                if leaves and n_cached_rows > self._backend.n_samples:  # limits the memory of nested splits
                    break
                leaves.append(leaf)
                n_remaining -= 1  # one of its children may precede the rest of the queue
            elif split := self._splits[leaf.key]:
                for child in split.children:
                    heapq.heappush(queue, child)
        return leaves


def _split_root(dataset: Dataset, backend: Backend, root: Leaf, config: BisectingConfig) -> Split | None:
    """Split the root. It has no row costs to sample by, so if a first split reveals a heavy tail, try again."""
    [split] = _split_leaves(dataset, backend, [root], config)
    if split is None or not has_heavy_tail(split.bisection.row_costs, backend.weights, backend.xp):
        return split
    [retry] = _split_leaves(dataset, backend, [root._replace(tail_costs=split.bisection.row_costs)], config)
    return min(split, retry or split, key=lambda candidate: sum(child.cost for child in candidate.children))


def _split_leaves(
    dataset: Dataset, backend: Backend, leaves: list[Leaf], config: BisectingConfig
) -> list[Split | None]:
    """Return the split of each of `leaves`, or None for one that has no split."""

    def create_split(leaf: Leaf, bisection: Bisection) -> Split:
        return Split(bisection, _create_children(backend, leaf, bisection, config.strategy))

    return bisect_leaves(dataset, backend, leaves, config.two_means, create_split)


def _create_children(backend: Backend, parent: Leaf, bisection: Bisection, strategy: BisectingStrategy) -> list[Leaf]:
    """Return the two leaves into which `bisection` splits `parent`. They have no keys yet."""
    xp = backend.xp
    leaves = []
    for child, mask in enumerate((~bisection.is_second_child, bisection.is_second_child)):
        positions = xp.nonzero(mask)[0]
        indices, costs = xp.take(parent.row_indices, positions), xp.take(bisection.row_costs, positions)
        cost = float(xp.sum(costs))
        score = indices.shape[0] if strategy == "largest_cluster" else cost
        tail_costs = costs if has_heavy_tail(costs, take_weights(backend, indices), xp) else None
        center = bisection.centers[child : child + 1, :]
        leaves.append(Leaf(-score, -1, indices, center, cost, tail_costs))
    return leaves


def _find_divided_group(dataset: Dataset, backend: Backend, leaf: Leaf, bisection: Bisection) -> DividedGroup | None:
    """Return a compact group of tail rows that has rows in both children of `bisection`, or None."""
    xp = backend.xp
    positions = find_tail_rows(bisection.row_costs, take_weights(backend, leaf.row_indices), xp)
    midpoint = xp.mean(bisection.centers, axis=0, keepdims=True)
    for _ in range(MAX_TAIL_GROUPS):
        is_second = xp.take(bisection.is_second_child, positions)
        if not 0 < int(xp.count_nonzero(is_second)) < positions.shape[0]:
            break
        indices, costs = xp.take(leaf.row_indices, positions), xp.take(bisection.row_costs, positions)
        farthest = int(xp.argmax(costs))
        centers = xp.concat([midpoint, backend.get_scaled_rows(backend.all_rows, indices[farthest : farthest + 1])])
        is_member, sq_dist = assign_two_centers(dataset, backend, indices, centers)
        new_costs = sq_dist if backend.weights is None else sq_dist * take_weights(backend, indices)
        part_costs = [float(xp.sum(costs[is_member & mask])) for mask in (~is_second, is_second)]
        if float(xp.sum(new_costs[is_member])) >= MAX_GROUP_COST_RATIO * sum(part_costs):
            break  # a continuous tail
        if min(part_costs):
            return DividedGroup(centers, min(part_costs))
        positions = positions[~is_member]
    return None


def _build_labels(backend: Backend, leaf_rows: list[Array], leaf_labels: Iterable[int]) -> Array:
    """Return (n_samples,) labels from the row indices and the label of each leaf."""
    xp = backend.xp
    indices = xp.concat(leaf_rows)
    leaves = zip(leaf_rows, leaf_labels, strict=True)
    labels = xp.concat([backend.full(rows.shape, label, xp.int32) for rows, label in leaves])
    if isinstance(indices, np.ndarray):
        labels[indices] = labels.copy()
        return labels
    return xp.take(labels, xp.argsort(indices))
