"""A simulated GPU: its memory is array-api-strict's second device, and Triton's interpreter runs its kernels.

It tests indexing, masks, ties and host logic. It does not model tensor-core rounding, races or speed.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache

import array_api_strict as strict
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from xpmeans._backends import device as devices
from xpmeans._backends import gpu_dispatch
from xpmeans._backends.cuda import compiler, first_use
from xpmeans._backends.cuda.runtime import Gpu, NoGpuError
from xpmeans._backends.matrix_views import MatrixView
from xpmeans._utils import array_api


def get_numpy_array(array):
    """Return the NumPy array that backs an array-api-strict array, or `array` itself."""
    return getattr(array, "_array", array)


class SimulatedGpu(Gpu):
    xp = strict
    device = strict.Device("device1")
    index = 0
    model = "simulated GPU"
    architecture = 90
    shared_bytes = 232_448
    driver = "13.0"
    multiprocessor_count = 1

    def __init__(self):
        self.free_bytes = 2**36
        self.tile_multiplier = 8  # enlarges small tiles, since interpreter time barely depends on tile size
        self.reverses_programs = False  # changes the order of atomic operations
        self.launches = Counter()
        self.allocations = []  # the (start, stop) addresses that the running kernel may access

    def activate(self):
        return nullcontext()

    def get_free_bytes(self):
        return self.free_bytes

    def allocate(self, shape, dtype, *, zeroed=False):
        # Fill with sentinel values, so that reads of uninitialized memory cause failures.
        array = np.full(shape, 0 if zeroed else np.nan if "float" in dtype else 2**30 - 1, dtype)
        return array if dtype == "float16" else self.xp.asarray(array, device=self.device)  # strict has no float16

    def clear(self, array):
        get_numpy_array(array)[...] = 0

    def capture_graph(self, launch_kernels):
        return launch_kernels

    def allocate_pinned(self, shape, dtype):
        return np.empty(shape, dtype)

    def to_contiguous(self, array):
        return (
            array
            if self.is_contiguous(array)
            else self.xp.asarray(get_numpy_array(array).copy(order="C"), device=self.device)
        )

    def to_csr_matrix(self, matrix):
        return matrix

    def is_contiguous(self, array):
        return get_numpy_array(array).flags.c_contiguous

    def get_address(self, array):
        return get_numpy_array(array).ctypes.data

    def get_numpy_dtype(self, array):
        return get_numpy_array(self.xp.empty(0, dtype=array.dtype) if isinstance(array, MatrixView) else array).dtype

    def fetch(self, array):
        return array_api.to_numpy(array)

    def synchronize(self):
        pass

    def record_event(self):
        return None

    @contextmanager
    def open_copy_stream(self, after):
        yield lambda destination, pinned: np.copyto(get_numpy_array(destination), pinned)


class _ScalarArray(np.ndarray):
    def __int__(self):  # Triton 3.6 takes loop bounds with int(), which NumPy 2.4 rejects for shape (1,)
        return int(self.item())


FIXED_GRID_KERNELS = {"assign_by_group", "compute_candidate_gains"}
ONE_TILE_KERNELS = {"pack_rows", "pack_centers", "add_to_stats", "update_centers", "compute_assigned_sq_dist"}
LARGE_TILES = {
    **{name: {"ROWS": 256} for name in ONE_TILE_KERNELS},
    "rerank_exact": {"PAIRS": 256, "ROWS": 64},
    "count_entries": {"ROWS": 512, "BLOCK": 2048},
}


def _enlarge_tiles(kernel_name, constants, n_programs, tile_multiplier):
    """Increase the tile sizes in `constants` in place, and return the number of programs that they need."""
    if kernel_name in FIXED_GRID_KERNELS:
        return n_programs
    if kernel_name == "sum_entries":  # its grid has a program for each tile of columns
        constants |= {"LANES": 256, "SCALAR_LANES": 256}
    if kernel_name in LARGE_TILES and "D" in constants:  # the other backends have kernels of the same names
        rows = constants.get("ROWS")
        constants |= LARGE_TILES[kernel_name]
        return -(-n_programs * rows // constants["ROWS"]) if kernel_name in ONE_TILE_KERNELS else 1
    is_large_assignment = kernel_name == "assign_all_centers" and n_programs > 2 * tile_multiplier
    if constants.get("ROWS", 64) <= 32 or is_large_assignment:
        constants["ROWS"] *= tile_multiplier
        return -(-n_programs // tile_multiplier)
    return n_programs


def _interpret(gpu, variant, n_programs, values):
    """Replace `compiler.run_variant`: interpret the kernel, with memory access limited to its arguments."""

    def convert_argument(triton_type, value):
        if value is None:
            return None
        triton_type = tl.str_to_ty(triton_type.rstrip("!"), None)
        data = np.array([value if isinstance(value, np.generic) else np.uint64(gpu.get_address(value))])
        return tl.tensor(interpreter.TensorHandle(data.view(_ScalarArray), triton_type), triton_type)

    named_values = dict(zip(variant.kernel.arg_names, values, strict=False))
    matrices = [get_numpy_array(value) for value in values if not isinstance(value, np.generic | None)]
    assert all(matrix.flags.c_contiguous for matrix in matrices)
    # Dense kernels receive a view of the first group's lower bounds, and reach the other groups in its base array.
    first_group = named_values.get("lower_bounds")
    owners = [get_numpy_array(first_group).base] if getattr(first_group, "ndim", None) == 1 else []
    gpu.allocations = [np.lib.array_utils.byte_bounds(array) for array in matrices + owners if array is not None]
    gpu.launches[variant.kernel.__name__] += 1
    constants = dict(variant.constants)
    # With a problem axis, a program's id encodes its problem and its tile.
    if gpu.tile_multiplier > 1 and named_values.get("n_problems") is None:
        n_programs = _enlarge_tiles(variant.kernel.__name__, constants, n_programs, gpu.tile_multiplier)
    with np.errstate(all="ignore"):  # a GPU raises no floating-point errors
        variant.kernel[(n_programs,)](*map(convert_argument, variant.argument_types, values, strict=True), **constants)


def _memoize_constructor(monkeypatch, cls, key):
    """Cache instance attributes by `key`, since constructing the same few types dominates the interpreter's time."""
    initialize = cls.__init__
    states = {}

    def initialize_from_cache(self, first, second):
        if (cache_key := key(first, second)) not in states:
            initialize(self, first, second)
            states[cache_key] = vars(self).copy()
        vars(self).update(states[cache_key], **({"handle": first} if cls is tl.tensor else {}))

    monkeypatch.setattr(cls, "__init__", initialize_from_cache)


def _speed_up_interpreter(monkeypatch):
    _memoize_constructor(monkeypatch, tl.block_type, lambda element, shape: (element.name, *map(int, shape)))
    _memoize_constructor(monkeypatch, tl.tensor, lambda handle, triton_type: triton_type.name)
    numpy_type = cache(interpreter._get_np_dtype)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda triton_type: np.dtype("u8") if triton_type.scalar.is_ptr() else numpy_type(triton_type.scalar),
    )
    # The overflow check is slow, and its result is read only in debug mode.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def install(monkeypatch):
    """Patch xpmeans and Triton to use a new `SimulatedGpu`, and return it."""
    gpu = SimulatedGpu()
    patched = set()

    def find_gpu(index):
        if index:
            raise NoGpuError("CUDA reports 1 GPU(s), with indices starting at 0.")
        return gpu

    def add_bounds_check(method, mask_position):
        def call_with_bounds_check(builder, *arguments, **options):
            pointers = next(x for x in arguments if isinstance(x, interpreter.TensorHandle)).data
            mask = arguments[mask_position]
            mask.data = mask.data.astype(bool)  # a broadcast comparison keeps its operand's type, which 3.9 rejects
            addresses = pointers[np.broadcast_to(mask.data, pointers.shape)]
            is_in_bounds = np.zeros(addresses.shape, bool)
            for first, last in gpu.allocations:
                is_in_bounds |= (addresses >= first) & (addresses < last)
            assert is_in_bounds.all(), "a kernel accessed memory outside its arguments"
            return method(builder, *arguments, **options)

        return call_with_bounds_check

    def patch_once(function, patch=interpreter._patch_lang):
        """Patch Triton's language once per launch. By default, every device function call repeats that slow step."""
        if (key := (gpu.launches.total(), function.__module__.partition(".")[0])) not in patched:
            patched.add(key)
            return patch(function)
        return None

    builder = interpreter.InterpreterBuilder
    for name, mask_position in ("create_masked_load", 1), ("create_masked_store", 2), ("create_atomic_rmw", 3):
        monkeypatch.setattr(builder, name, add_bounds_check(getattr(builder, name), mask_position))

    def set_program_index(self, x, y, z, set_index=builder.set_grid_idx):
        set_index(self, self.grid_dim[0] - 1 - x if gpu.reverses_programs else x, y, z)

    monkeypatch.setattr(builder, "set_grid_idx", set_program_index)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    _speed_up_interpreter(monkeypatch)
    monkeypatch.setattr(compiler, "run_variant", _interpret)
    monkeypatch.setattr(devices, "find_gpu", find_gpu)
    monkeypatch.setattr(
        array_api, "get_cuda_index", lambda array: 0 if getattr(array, "device", None) == gpu.device else None
    )
    # The first-use self-tests take seconds in the interpreter, so they run only after `enable_self_tests`.
    skipped = [(gpu_dispatch, "find_kernel_failure", None), (first_use, "find_failures", [])]
    self_tests = [getattr(module, name) for module, name, _ in skipped]
    for module, name, result in skipped:
        monkeypatch.setattr(module, name, lambda *arguments, result=result: result)

    def enable_self_tests():
        for (module, name, _), self_test in zip(skipped, self_tests, strict=True):
            monkeypatch.setattr(module, name, self_test)

    gpu.enable_self_tests = enable_self_tests
    return gpu
