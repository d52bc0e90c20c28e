"""Validation of the parameters that are not arrays."""

import math
import os
import re
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from xpmeans._backends.metric import METRICS, Metric

RandomGenerator = np.random.RandomState | np.random.Generator
METRIC_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
METRIC_NAMES = (*METRICS, "minkowski")
_SIZE_PREFIXES = " kmgt"  # the index is the power of 1000 or 1024


class Resources(NamedTuple):
    """The device, memory and threads that one call may use. On a given device, they do not change the results."""

    device: str | None
    working_memory: int | None  # bytes
    n_threads: int | None
    quiet: bool = False  # suppresses `DeviceFallbackWarning`


def check_resources(device: str | None, working_memory: float | str | None, n_threads: int | None) -> Resources:
    """Validate `working_memory` and `n_threads`, and return them with `device`, which is validated on first use."""
    n_threads = None if n_threads is None else check_integer("n_threads", n_threads)
    memory_bytes = None if working_memory is None else _parse_memory_size(working_memory)
    return Resources(device, memory_bytes, n_threads, quiet=device == "auto")


def resolve_resources(device: str | None, working_memory: float | str | None, n_threads: int | None) -> Resources:
    """Like `check_resources`, but `device=None` defaults to the environment variable XPMEANS_DEVICE."""
    if device is None:
        device = os.environ.get("XPMEANS_DEVICE") or None
    return check_resources(device, working_memory, n_threads)


def check_random_state(random_state: Any) -> RandomGenerator:
    """Return the generator for `random_state`. As in scikit-learn, None means NumPy's global `RandomState`."""
    if random_state is None or random_state is np.random:
        return np.random.mtrand._rand
    if isinstance(random_state, RandomGenerator):
        return random_state
    if not isinstance(random_state, Integral) or not 0 <= int(random_state) < 2**32:
        expected = "None, a RandomState, a Generator or an integer from 0 to 2**32 - 1"
        raise ValueError(f"random_state must be {expected}, not {random_state!r}.")
    return np.random.RandomState(int(random_state))


def get_rng_state(rng: RandomGenerator) -> Any:
    """Return the state of `rng` as a dictionary, for `set_rng_state`."""
    return rng.bit_generator.state if isinstance(rng, np.random.Generator) else rng.get_state(legacy=False)


def set_rng_state(rng: RandomGenerator, state: Any) -> None:
    """Restore a `state` from `get_rng_state`."""
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    else:
        rng.set_state(state)


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return the parameter `name` as an int. Raises `ValueError` unless `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_tol(tol: Any) -> float:
    """Return `tol` as a float. Raises `ValueError` unless it is finite and non-negative."""
    if not isinstance(tol, (float, int, Real)) or not 0 <= float(tol) < math.inf:
        raise ValueError(f"tol must be a finite number of at least 0, not {tol!r}.")
    return float(tol)


def check_minkowski_p(p: Any) -> float:
    """Return the Minkowski order `p` as a float. Raises `ValueError` unless p >= 1; infinity is allowed."""
    if isinstance(p, bool) or not isinstance(p, (float, Real)) or not float(p) >= 1:
        raise ValueError(f"p must be a number of at least 1, not {p!r}; p < 1 violates the triangle inequality.")
    return float(p)


def check_metric(metric: Any, p: Any) -> Metric:
    """Return the `Metric` for a metric name or alias. `p` is always validated, but only "minkowski" uses it."""
    name = METRIC_ALIASES.get(metric, metric) if isinstance(metric, str) else metric
    order = check_minkowski_p(p)
    return METRICS.get(check_choice("metric", name, METRIC_NAMES)) or Metric(order)


def check_center_metric(metric: Any, p: Any) -> Metric:
    """Like `check_metric`, for the metrics whose cost k-means can minimize."""
    result = check_metric(check_choice("metric", metric, ("euclidean", "cosine", "manhattan", "minkowski")), p)
    if result.p == math.inf:
        raise ValueError("p must be finite, because the cost is the distance to the power p.")
    return result


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, the parameter `name`. Raises `ValueError` unless it is one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _parse_memory_size(size: Any) -> int:
    """Return the byte count for a number, or for a string such as "256MB" or "1.5 GiB"."""
    n_bytes = float(size) if isinstance(size, Real) and not isinstance(size, bool) else 0
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([kmgt])(i?))?b?\s*", size.lower())):
        number, prefix, is_binary = match.groups()
        n_bytes = float(number) * (1024 if is_binary else 1000) ** _SIZE_PREFIXES.index(prefix or " ")
    if not 1 <= n_bytes < math.inf:
        raise ValueError(f"working_memory must be a number of bytes or a string such as '256MB', not {size!r}.")
    return int(n_bytes)
