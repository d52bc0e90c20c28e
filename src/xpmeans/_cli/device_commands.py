"""Handlers of the `info`, `check-gpu` and `compile` subcommands."""

import os
import time
import warnings
from argparse import Namespace

from xpmeans._backends.cuda.runtime import NoGpuError, find_gpu
from xpmeans._backends.dispatch import is_array_api_forced
from xpmeans._cli.diagnostics.gpu_check import TABLE_HEADER, run_gpu_checks
from xpmeans._cli.diagnostics.info import describe_gpu, describe_gpus, describe_software


def run_info(args: Namespace) -> None:
    """Print the software versions, the CPU and the GPUs."""
    print(*describe_software(), *describe_gpus(), sep="\n")


def run_check_gpu(args: Namespace) -> int:
    """Print a Markdown table of GPU checks and benchmarks, and return 1 if any check fails."""
    try:
        gpu = find_gpu(args.gpu)
    except NoGpuError as error:
        raise ValueError(error) from error
    print(*describe_software(), describe_gpu(gpu), "", TABLE_HEADER, sep="\n", flush=True)
    all_passed = True
    for result in run_gpu_checks(gpu, include_benchmarks=not args.no_timing):
        print(result, flush=True)
        all_passed &= result.passed
    return 0 if all_passed else 1


def run_compile(args: Namespace) -> None:
    """Fill the kernel cache by running the selected workloads, and print the time that each takes."""
    if is_array_api_forced():
        raise ValueError("XPMEANS_BACKEND=array_api disables the kernels; unset it to compile them.")
    # These import Numba and scikit-learn, which the other commands load later or not at all.
    from xpmeans._backends.cpu import cache_location, compile_notice, compiler, polling
    from xpmeans._cli.compile_workloads import WORKLOADS

    directory = cache_location.check_cache_directory()
    print(f"Compiling {compiler.describe_target()} into {directory}", flush=True)
    compile_notice.COMPILE_NOTICE.is_enabled = False
    if os.name == "posix":
        polling.load_poll_function()  # no workload reaches this kernel on a single core
    for name in dict.fromkeys(args.workloads or WORKLOADS):
        for dtype in [args.dtype] if args.dtype else ["float32", "float64"]:
            start_time = time.monotonic()
            with warnings.catch_warnings(action="ignore"):  # about the convergence of the generated problems
                WORKLOADS[name](dtype)
            print(f"{name}, {dtype}: {time.monotonic() - start_time:.1f} s", flush=True)
