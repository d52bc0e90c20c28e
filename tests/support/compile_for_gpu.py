"""Compile every CUDA kernel for an architecture, without a GPU, and print its resource usage as a JSON line.

`python compile_for_gpu.py ARCHITECTURE DTYPE:N_FEATURES[:MODULE] ...`. `DTYPE:other` selects the kernels that are not
specific to dense Euclidean rows, and `batch:N_FEATURES` those of many problems.
Triton's interpreter must be disabled in the process.
"""

import json
import re
import subprocess
import sys

import numpy as np
from triton import knobs

from simulated_gpu import SimulatedGpu
from xpmeans._backends.cuda import compiler, minkowski, norms, pairwise, scans, selection
from xpmeans._backends.cuda.backend import CudaBackend
from xpmeans._backends.cuda.multi.self_test import compare_batches
from xpmeans._backends.cuda.self_test import RowFormat, compare_backends, compare_groups
from xpmeans._backends.cuda.sparse.self_test import check_sparse_kernels
from xpmeans._backends.cuda.tiles import MIN_GROUP_SIZE, choose_tiles
from xpmeans._backends.device import HOST

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}  # the shared memory limit per block


def run_dense_self_tests(gpu, dtype, n_features):
    row_format = RowFormat(np.dtype(dtype), n_features, weighted=dtype == "f8", is_cosine=dtype == "f2")
    compare_backends(gpu, CudaBackend, row_format)
    tiles = choose_tiles(gpu.architecture, gpu.shared_bytes, n_features)
    for group_size in (MIN_GROUP_SIZE, tiles.max_group_size) if tiles.uses_tensor_cores else ():
        compare_groups(gpu, CudaBackend, row_format, group_size)
    scans.compare_max_abs(gpu, np.dtype("f4" if dtype == "u1" else dtype))
    scans.compare_inverse_norms(gpu, row_format.dtype, n_features)


def run_other_self_tests(gpu, dtype):
    for norm_kind in range(len(norms.SELF_TEST_P_VALUES)):
        norms.compare_distances(gpu, dtype, dtype, norm_kind)
    pairwise.compare_separation_and_diameter(gpu, norms.select_norm_kind(2))
    pairwise.compare_membership(gpu)
    selection.compare_selection(gpu)
    for p in 1, 3, 2.5:
        minkowski.compare_minkowski(gpu, dtype, norms.select_norm_kind(p))
    check_sparse_kernels(gpu, dtype, np.dtype(f"i{dtype.itemsize}"))


def list_variants(architecture, dtype, size):
    """Return the variants that the self-tests launch, which cover every kernel. No kernel is run."""
    gpu = SimulatedGpu()
    variants = {}
    gpu.architecture = architecture
    gpu.shared_bytes = SHARED_BYTES[architecture]
    gpu.fetch = lambda array: np.ones(array.shape)
    gpu.get_address = lambda array: 0  # CuPy's allocations are aligned
    compiler.run_variant = lambda gpu, variant, *_: variants.setdefault(variant)
    with np.errstate(all="ignore"):
        if size == "other":
            run_other_self_tests(gpu, np.dtype(dtype))
        else:
            # array-api-strict has no float16
            gpu.xp = HOST.xp
            gpu.device = HOST.device
            if dtype == "batch":
                # Host code indexes with the kernels' outputs.
                gpu.allocate = lambda shape, dtype, zeroed=False: np.zeros(shape, dtype)
                compare_batches(gpu, int(size))
            else:
                run_dense_self_tests(gpu, dtype, int(size))
    return list(variants)


def describe_variant(variant, architecture):
    """Compile `variant`, and return its registers, spilled bytes, unused shared memory and notable instructions."""
    compiled = compiler.compile_variant(variant, architecture)
    ptx = compiled.asm["ptx"]
    cubin = compiled.metadata_group[f"{compiled.metadata.name}.cubin"]
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True)
    return {
        "kernel": f"{variant.kernel.__module__}.{variant.kernel.__name__}",
        "registers": int(re.findall(r"REG:(\d+)", usage)[0]),
        "spilled": int(re.findall(r"STACK:(\d+)", usage)[0]),
        "spare_shared": SHARED_BYTES[architecture] - compiled.metadata.shared,
        "instructions": [name for name in ("mma.sync", "wgmma.mma_async", "tcgen05.mma", "cp.async") if name in ptx],
    }


def main(architecture, cases):
    for case in cases:
        dtype, size, *modules = case.split(":")
        for variant in list_variants(architecture, dtype, size):
            if modules and variant.kernel.__module__.rpartition(".")[2] not in modules:
                continue
            print(json.dumps({"case": case, **describe_variant(variant, architecture)}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
