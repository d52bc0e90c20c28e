"""The precision cascade of the assignment step: each stage labels most rows and passes the rest to a finer one."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.cpu.assignment import fused_argmin, packing, quantization, quantized_argmin, quantized_centers
from xpmeans._backends.cpu.compiler import LANES
from xpmeans._backends.error_bounds import ApproxTransform
from xpmeans._utils.array_api import Array

MAX_SEEDING_CANDIDATES = 16  # k-means++ reads only their float32 tiles


class CascadeStage(NamedTuple):
    """The kernel of one precision level, with the functions that build its arguments."""

    assign_labels: Callable[..., int]
    pack_centers: Callable[[Array, ApproxTransform], Any]
    allocate_workspace: Callable[[int], Any]
    adjust_transform: Callable[[ApproxTransform], ApproxTransform] = lambda transform: transform


FLOAT32_STAGE = CascadeStage(fused_argmin.assign_labels, packing.pack_centers, fused_argmin.allocate_workspace)
INT16_STAGE = CascadeStage(
    fused_argmin.assign_labels,
    fused_argmin.pack_int16_centers,
    fused_argmin.allocate_workspace,
    quantization.add_quantization_error,
)
HIGH_DIM_INT8_STAGE, HIGH_DIM_INT16_STAGE = (
    CascadeStage(
        quantized_argmin.assign_labels,
        partial(quantized_centers.pack_centers, dtype=dtype),
        partial(quantized_argmin.allocate_workspace, dtype=dtype),
    )
    for dtype in (np.uint8, np.int16)
)


def choose_stages(n_rows: int, n_clusters: int, n_features: int) -> list[CascadeStage]:
    """Return the stages that speed up this shape, fastest first.

    The thresholds are the measured crossover points on AVX-512 and AVX2.
    """
    # NEON has no faster product that every Arm CPU supports, and a small problem would not amortize the packing.
    if LANES < 8 or n_rows < 256 or n_rows * n_clusters * n_features < 2**24:
        return [FLOAT32_STAGE]
    # The simpler error bound of `INT16_STAGE` leaves too many high-dimensional rows ambiguous.
    if n_features > 256:
        # With few centers, the reranking after int8 products takes longer than those save.
        min_clusters = {HIGH_DIM_INT8_STAGE: 33, HIGH_DIM_INT16_STAGE: 8, FLOAT32_STAGE: 0}
        return [stage for stage, minimum in min_clusters.items() if n_clusters >= minimum]
    if (n_features - 48) * n_clusters >= 10_000:
        return [HIGH_DIM_INT8_STAGE, FLOAT32_STAGE]
    if max(n_features - 8, 0) * (n_clusters - 12) < 400:
        return [FLOAT32_STAGE]
    # Where a few axes dominate, the int8 stage is the more precise one.
    if n_features >= 32 and n_clusters >= 48:
        return [INT16_STAGE, HIGH_DIM_INT8_STAGE, FLOAT32_STAGE]
    return [INT16_STAGE, FLOAT32_STAGE]


class LazyValue[T]:
    """A value that the first thread to need it computes, while the others wait."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._results: list[T] = []
        self._lock = threading.Lock()

    def get_value(self) -> T:
        with self._lock:
            self._results = self._results or [self._compute()]
        return self._results[0]


class CascadeCenters:
    """Ungrouped centers, packed lazily for each cascade stage."""

    def __init__(
        self, centers: Array, get_transform: Callable[[Array | None], ApproxTransform], n_rows: int, encoded: Any = None
    ) -> None:
        """`get_transform` returns the transform for an origin, or for the origin of the rows if given None.

        `encoded` is a result of `ProjectionSelector.encode_centers`. If given, it replaces the cascade in labeling.
        """
        self.encoded = encoded
        self.centers = centers
        self.stages = choose_stages(n_rows, *centers.shape)
        self._packed = {stage: LazyValue(partial(_pack_stage, stage, centers, get_transform)) for stage in self.stages}
        # The first stage is packed before the threads start, unless these may be candidates of k-means++.
        if encoded is None and (len(centers) > MAX_SEEDING_CANDIDATES or len(self.stages) == 1):
            self.get_packed(self.stages[0])

    def get_packed(self, stage: CascadeStage) -> tuple[ApproxTransform, Any]:
        """Return the transform and the packed centers for `stage`, packing them on first use."""
        return self._packed[stage].get_value()


def _pack_stage(
    stage: CascadeStage, centers: Array, get_transform: Callable[[Array | None], ApproxTransform]
) -> tuple[ApproxTransform, Any]:
    # The int8 error grows with the centers' norms, which are smallest relative to their mean.
    origin = centers[:: 1 + len(centers) // 128].mean(axis=0) if stage is HIGH_DIM_INT8_STAGE else None
    transform = stage.adjust_transform(get_transform(origin))
    return transform, stage.pack_centers(centers, transform)
