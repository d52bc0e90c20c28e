"""Compiling the kernels for other CPUs, the disk cache, and memory accesses at the end of an array."""

import os
import platform
import sys

import pytest
from llvmlite import binding

import oracle
from xpmeans._backends.cpu import disk_cache
from xpmeans._backends.cpu.compiler import HAS_VNNI, LANES

requires_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 host")
# Each value is (LLVM CPU name, CPU features, float32 lanes).
TARGETS = {
    "avx2": ("haswell", "+avx,+avx2,+fma,+bmi2,+popcnt", 8),
    "avx512": ("skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq", 16),
    "avx2-vnni": ("alderlake", "+avx,+avx2,+fma,+bmi2,+popcnt,+avxvnni", 8),
    "avx512-vnni": ("cascadelake", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni", 16),
    "128-bit": ("generic", "", 4),
}
SMALL_FIT_PROGRAM = """
    import oracle, xpmeans
    X = oracle.make_hard_data("noise", 3000, 8)  # too large for the direct loop
    result = xpmeans.solvers.lloyd(X, X[:9])
    oracle.assert_exact_result(X, result.centers, result.labels, result.inertia)
    from xpmeans._backends.cpu.assignment import fused_argmin
    print(len(fused_argmin.assign_labels.stats.cache_hits))
"""


@requires_x86
@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_each_tile_shape_passes_the_contract_tests(tmp_path, target):
    cpu_name, features, lanes = TARGETS[target]
    is_native = all(binding.get_host_cpu_features()[feature[1:]] for feature in features.split(",") if feature)
    if not is_native and LANES < 8:
        pytest.skip(f"this CPU can neither run nor emulate {target}")
    if (lanes, "vnni" in features) == (LANES, HAS_VNNI):
        pytest.skip("the other tests run these kernels")
    # Only the integer assignment kernels depend on VNNI, so the others are tested once for each lane count.
    tests_all_kernels = lanes != LANES and "vnni" not in features
    names = ["test_contract.py", "test_pairwise.py"] if tests_all_kernels else ["test_contract.py"]
    keywords = (
        "kernels"
        if tests_all_kernels
        else "kernels and (assign_labels or single_pass or integer or int8 or group_bounds)"
    )
    test_paths = [os.path.join(os.path.dirname(__file__), "..", name) for name in names]
    program = f"""
        import sys, pytest, emulated_x86
        if not {is_native}:
            emulated_x86.install({lanes}, has_vnni={"vnni" in features})
        from xpmeans._backends.cpu.compiler import LANES
        assert LANES == {lanes}
        sys.exit(pytest.main([*{test_paths!r}, "-qx", "-k", {keywords!r}, "-p", "no:cacheprovider"]))
    """
    native_target = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    environment = native_target if is_native else {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert " passed" in oracle.run_python(program, **environment)


@requires_x86
@pytest.mark.slow
@pytest.mark.parametrize("target", [target for target in TARGETS if target != "128-bit"])
def test_int8_kernel_cross_compiles_to_dot_product_instructions(tmp_path, target):
    cpu_name, features, lanes = TARGETS[target]
    instruction = f"{'vpdpbusd' if 'vnni' in target else 'vpmaddubsw'}.*{'zmm' if lanes == 16 else 'ymm'}"
    program = f"""
        import re, numba, numpy as np, xpmeans
        from xpmeans._backends.cpu.assignment import cascade, quantized_argmin
        from xpmeans._backends.cpu.dispatcher import KernelDispatcher
        def compile_and_exit(*args):
            kernel = quantized_argmin.assign_labels
            kernel.compile(tuple(map(numba.typeof, args)))
            print(len(re.findall({instruction!r}, kernel.inspect_asm(kernel.signatures[0]))))
            raise SystemExit
        first_stage = cascade.choose_stages(999, 99, 999)[0]
        KernelDispatcher.__call__ = lambda *_: 1  # this CPU may be unable to run the kernels that pack the centers
        cascade.choose_stages = lambda *_: [first_stage._replace(assign_labels=compile_and_exit)]
        xpmeans.solvers.lloyd(np.eye(999, dtype="f4"), np.eye(99, 999), max_iter=1, n_threads=1)
    """
    environment = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert int(oracle.run_python(program, **environment)) >= 8


@requires_x86
@pytest.mark.slow
def test_128_bit_kernels_compile_to_neon_multiply_adds(tmp_path):
    program = """
        import re, oracle, xpmeans
        from llvmlite import binding
        from xpmeans._backends.cpu import kmeans_plusplus
        from xpmeans._backends.cpu.assignment import fused_argmin, grouped_argmin
        from xpmeans._backends.cpu.local_search import random_swap
        from xpmeans._backends.cpu.pairwise import block_loop
        X = oracle.make_hard_data("noise", 500, 50).astype("f4")
        xpmeans.KMeans(40, algorithm="yinyang", effort="plain", random_state=0).fit_transform(X)
        xpmeans.KMeans(4).fit(X)
        xpmeans.kmeans_plusplus(X, 400)
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1", opt=3)
        for kernel, instruction in [
            (fused_argmin.assign_labels, r"fmla\\s+v\\d+\\.4s"),
            (kmeans_plusplus.compute_candidate_gains, r"fmla\\s+v\\d+\\.4s"),
            (block_loop.run_block_loop, r"fmla\\s+v\\d+\\.2d"),
            (random_swap.run_swap_trials, r"fmla\\s+v\\d+\\.2d"),
            (grouped_argmin.assign_labels, r"smlal2?\\s+v\\d+\\.4s"),
        ]:
            x86_lines = r"target (triple|datalayout).*|.*llvm.x86.sse2.pause.*"
            llvm_ir = re.sub(x86_lines, "", kernel.inspect_llvm(kernel.signatures[0]))
            print(len(re.findall(instruction, machine.emit_assembly(binding.parse_assembly(llvm_ir)))))
    """
    counts = oracle.run_python(program, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)).split()
    assert [int(count) >= 16 for count in counts] == [True] * 5


def test_second_process_loads_cached_kernels_from_a_read_only_directory(tmp_path):
    # File permissions do not restrict root, so the write that Numba probes a directory with is made to fail.
    read_only_prelude = """
    import tempfile
    tempfile.TemporaryFile = lambda **_: open("/", "w")"""
    programs = SMALL_FIT_PROGRAM, read_only_prelude + SMALL_FIT_PROGRAM
    assert [oracle.run_python(program, NUMBA_CACHE_DIR=str(tmp_path)).strip() for program in programs] == ["0", "1"]


@pytest.mark.parametrize(("edited", "is_invalidated"), [("own", True), ("a", True), ("b", True), ("c", False)])
def test_cache_key_covers_exactly_the_imported_sources(tmp_path, monkeypatch, edited, is_invalidated):
    sources = {"own": "from xpmeans import (\n    a,\n)\n", "a": "from xpmeans.b import c\n", "b": "", "c": ""}
    (tmp_path / "xpmeans").mkdir()
    monkeypatch.setattr(disk_cache, "_SOURCE_ROOT", tmp_path)
    monkeypatch.setattr(disk_cache, "_scan_module", disk_cache._scan_module.__wrapped__)
    hashes = []
    for suffix in "", "LIMIT = 1\n":
        for name, source in sources.items():
            (tmp_path / "xpmeans" / f"{name}.py").write_text(source + suffix * (name == edited))
        hashes.append(disk_cache.hash_module_sources.__wrapped__("xpmeans.own"))
    assert (hashes[0] != hashes[1]) == is_invalidated


def test_kernels_run_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert oracle.run_python(SMALL_FIT_PROGRAM, **environment).strip() == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
def test_no_kernel_reads_past_the_end_of_x():
    program = """
        import ctypes, mmap, numpy as np, oracle, xpmeans
        size = 16 * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
        from xpmeans._backends.cpu.assignment import cascade
        choose_stages = cascade.choose_stages
        cascade.choose_stages = lambda n_rows, n_clusters, n_features: choose_stages(2**20, 2000, n_features)
        for shape in (512, 1), (513, 1), (512, 2), (481, 3), (256, 7), (99, 33), (65, 131), (33, 451):
            values = oracle.make_hard_data("noise", *shape).astype("f4")
            X = memory[size - values.nbytes : size].view("f4").reshape(shape)
            X[:] = values
            for algorithm in "hamerly", "elkan":
                model = xpmeans.KMeans(31, algorithm=algorithm, effort="plain", random_state=0)
                model.fit_transform(X)
                oracle.assert_exact_model(model, values)
            assert xpmeans.distances.pairwise_distances(X, metric="cosine").max() <= 2
        print("done")
    """
    assert oracle.run_python(program).strip() == "done"
