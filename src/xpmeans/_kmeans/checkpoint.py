"""Saving the state of a fit to an npz file of plain arrays, so that an interrupted fit can resume.

The keys and the text that is hashed into the job id belong to format version 1, and must not follow renames.
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xpmeans._backends.base import Backend
from xpmeans._backends.types import FIRST_SUM_COLUMN, SQ_SUM_COLUMN, WEIGHT_COLUMN
from xpmeans._kmeans.cluster_stats import accumulate_stats
from xpmeans._kmeans.fit_config import KMeansConfig
from xpmeans._kmeans.iteration import IterationStats, LloydState
from xpmeans._utils.array_api import Array, move_array, to_numpy
from xpmeans._utils.atomic_write import AtomicWriter
from xpmeans._utils.model_files import read_npz
from xpmeans._validation.parameters import get_rng_state, set_rng_state

FORMAT_NAME = "xpmeans checkpoint"
FORMAT_VERSION = 1
N_CHECKSUM_GROUPS = 61
SAVE_INTERVAL_FACTOR = 20  # minimum time between saves, as a multiple of the duration of the last save
HEADER_KEYS = {"format", "version", "job", "sums"}
RUN_KEYS = {"start", "random"}
STATE_KEYS = {"labelled_by", "anchors", "totals", "centers", "steps", "threshold"}


class Checkpoint:
    """Stores, for each started run, the initial centers of its final Lloyd run, the RNG state and a `LloydState`."""

    def __init__(self, path: Any, backend: Backend, config: KMeansConfig, user_centers: Sequence[Array | None]) -> None:
        """Load the file at `path`, or create it. Raise `ValueError` if it belongs to another fit."""
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir() or not Path(path).parent.is_dir():
            raise ValueError(f"checkpoint must be the path of a file in an existing directory, not {path!r}.")
        self._path = Path(path)
        self._backend = backend
        self._rng = rng = config.rng
        self._next_save_time = 0.0
        header = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "job": _compute_job_id(backend, config, user_centers),
            "seed": None if rng is None or rng is np.random.mtrand._rand else _encode_json(get_rng_state(rng)),
            "sums": to_numpy(backend.shards.sum_results(_compute_checksum)),
        }
        self._entries = self._load(header) if self._path.exists() else header
        self._save()  # so that an unwritable path fails before the fit

    def has_run(self, run_index: int) -> bool:
        """Return whether the initial centers of this run are stored."""
        return f"{run_index}.start" in self._entries

    def add_run(self, run_index: int, initial_centers: Array) -> None:
        """Save the centers that the local search of a run found, and the RNG state after it."""
        self._entries[f"{run_index}.start"] = to_numpy(initial_centers)
        self._entries[f"{run_index}.random"] = _encode_json(get_rng_state(self._rng) if self._rng else None)
        self._save()

    def restore_rng(self, run_index: int) -> None:
        """Set the RNG to its state after the local search of a stored run."""
        if self._rng:
            set_rng_state(self._rng, json.loads(str(self._entries[f"{run_index}.random"])))

    def load_run(self, run_index: int) -> tuple[Array, LloydState | None]:
        """Return the initial centers of a stored run, and its last saved state if it has one."""
        entries = self._entries

        def load_array(key: str) -> Array:
            return move_array(entries[f"{run_index}.{key}"].copy(), self._backend.xp, self._backend.device)

        if f"{run_index}.steps" not in entries:
            return load_array("start"), None
        records = entries[f"{run_index}.steps"].tolist()
        return load_array("start"), LloydState(
            previous_centers=load_array("labelled_by"),
            cluster_stats=(load_array("anchors"), load_array("totals")),
            centers=load_array("centers"),
            history=[IterationStats(inertia, sq_shift, int(count)) for inertia, sq_shift, count in records],
            sq_shift_threshold=float(entries[f"{run_index}.threshold"]),
        )

    def save_if_due(self, run_index: int, state: LloydState) -> None:
        """Save `state`, unless the last save is too recent."""
        if time.monotonic() < self._next_save_time:
            return
        shift_points, totals = state.cluster_stats
        entries = {
            "labelled_by": to_numpy(state.previous_centers).copy(),
            "anchors": to_numpy(shift_points).copy(),
            "totals": to_numpy(totals).copy(),
            "centers": to_numpy(state.centers).copy(),
            "steps": np.array([(inertia, sq_shift, int(count)) for inertia, sq_shift, count in state.history]),
            "threshold": state.sq_shift_threshold,
        }
        self._entries |= {f"{run_index}.{key}": value for key, value in entries.items()}
        self._save()

    def delete(self) -> None:
        """Delete the file."""
        self._path.unlink(missing_ok=True)

    def _save(self) -> None:
        """Replace the file atomically, and schedule the next save."""
        start_time = time.monotonic()
        with AtomicWriter() as writer, writer.open(self._path, fixed_name=True) as file:
            np.savez(file, **{key: value for key, value in self._entries.items() if value is not None})
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_FACTOR * (time.monotonic() - start_time)

    def _load(self, header: dict[str, Any]) -> dict[str, Any]:
        """Read the file's entries. Raise `ValueError` unless they match this fit's `header`."""
        path = self._path
        hint = "delete it, or pass another path as checkpoint"
        entries = read_npz(path)
        is_checkpoint = str(entries.get("format")) == FORMAT_NAME
        if is_checkpoint and entries.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {entries['version']}; only {FORMAT_VERSION} is supported.")
        if not (is_checkpoint and _has_required_keys(entries)):
            raise ValueError(f"{path} is not a checkpoint of xpmeans, or is corrupt; {hint}.")
        is_same_job = str(entries["job"]) == header["job"] and str(entries.get("seed")) == str(header["seed"])
        if not (is_same_job and _checksums_match(entries["sums"], header["sums"])):
            raise ValueError(f"{path} is the checkpoint of a fit with other data or parameters; {hint}.")
        return entries


def _has_required_keys(entries: dict[str, Any]) -> bool:
    """Return whether the header and each run are complete. A corrupt zip directory can omit entries without error."""
    keys_by_run: dict[str, set[str]] = {}
    for key in entries.keys() - HEADER_KEYS - {"seed"}:
        run_index, _, name = key.partition(".")
        keys_by_run.setdefault(run_index, set()).add(name)
    return entries.keys() >= HEADER_KEYS and all(
        keys in (RUN_KEYS, RUN_KEYS | STATE_KEYS) for keys in keys_by_run.values()
    )


def _compute_job_id(backend: Backend, config: KMeansConfig, user_centers: Sequence[Array | None]) -> str:
    """Hash the parameters, the shape and scaling of the data, and any given centers."""
    metric = config.metric
    scaling = backend.scaling
    init_name = config.init.kind if config.init.is_builtin else "given"
    description = (
        f"(({config.n_clusters!r}, {init_name!r}, {config.effort!r}, "
        f"{config.max_iter!r}, {config.tol!r}, {config.n_init!r}, "
        f"Metric(p={metric.p!r}, squared={metric.is_squared!r}, angular={metric.is_cosine!r})), "
        f"{backend.n_samples!r}, {backend.n_features!r}, "
        f"Frame(exponent={scaling.exponent!r}, to_bound={scaling.bound_scale!r}, angular={scaling.is_cosine!r}), "
        f"{backend.weights is None!r})"
    )
    center_bytes = b"".join(to_numpy(centers).tobytes() for centers in user_centers) if config.init.is_array else b""
    if config.fixed_centers is not None:
        center_bytes += b"fixed" + config.fixed_centers.tobytes()
    return hashlib.sha256(description.encode() + center_bytes).hexdigest()


def _compute_checksum(backend: Backend) -> Array:
    """Return the statistics of the rows grouped by index, which depend on both their values and their order."""
    groups = np.resize(np.roll(np.arange(N_CHECKSUM_GROUPS, dtype=np.int32), -backend.row_offset), backend.n_samples)
    return accumulate_stats(
        backend, backend.full((N_CHECKSUM_GROUPS, backend.n_features), 0), backend.shards.distribute_row_values(groups)
    )


def _checksums_match(saved: Array, current: Array) -> bool:
    """Compare two checksums, tolerating the rounding differences of another shard layout."""
    magnitudes = np.sqrt(saved[:, WEIGHT_COLUMN]) * np.sqrt(saved[:, SQ_SUM_COLUMN])
    sums_match = (abs(saved - current)[:, FIRST_SUM_COLUMN:] <= 1e-9 * magnitudes[:, None]).all()
    return bool(
        sums_match and np.allclose(saved[:, :FIRST_SUM_COLUMN], current[:, :FIRST_SUM_COLUMN], rtol=1e-9, atol=0)
    )


def _encode_json(rng_state: Any) -> str:
    return json.dumps(rng_state, default=lambda array: array.tolist())
