"""The interface through which the Lloyd loop queues iterations on an asynchronous device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from xpmeans._backends.types import CenterUpdate
from xpmeans._utils.array_api import Array

NEVER_HALT = -1.0  # a convergence threshold that no center shift reaches


class MomentumState(NamedTuple):
    """What an iteration with momentum needs from the previous iteration."""

    means: Array  # (n_clusters, n_features) its updated centers, before extrapolation
    inertia: float  # before its update; extrapolated centers with a higher inertia are rejected


class IterationBatch(NamedTuple):
    """The results of consecutive iterations. All arrays hold the last iteration's values until the runner is reused."""

    previous_centers: Array  # (n_clusters, n_features) the centers before the last update
    previous_means: Array  # (n_clusters, n_features) the result of the update before it; valid only with momentum
    updates: list[CenterUpdate]  # one per iteration
    reassigned_counts: list[int]  # the number of reassigned rows in each iteration


class IterationRunner(Protocol):
    """Queues several iterations on an asynchronous device."""

    def run_iterations(
        self,
        iterate: Callable[[Array], Any],
        centers: Array,
        max_count: int,
        threshold: float,
        momentum: MomentumState | None,
    ) -> IterationBatch:
        """Call `iterate` up to `max_count` times, starting from `centers`, and synchronize with the device once.

        Stops after an iteration that leaves a cluster stale or empty, or whose squared shift is at most `threshold`.
        `iterate` assigns labels, accumulates statistics and calls `update_centers`; it must not read any result.
        With `momentum`, it applies `extrapolate_centers` between iterations, and also stops if the inertia rises.
        """
