"""Swap trials on several threads, with the result of running them in order.

Most trials are rejected and leave the state unchanged. So threads run consecutive trials from one state, the first
accepted trial is committed, and the trials after it run again.
"""

import threading

import numpy as np

from xpmeans._backends.cpu.local_search import random_swap
from xpmeans._backends.cpu.local_search.random_swap import SwapState, TransposedSample
from xpmeans._backends.executor import ChunkExecutor
from xpmeans._utils.array_api import Array


def run_trials_speculatively(
    sample: TransposedSample, state: SwapState, removed_clusters: Array, inserted_rows: Array, executor: ChunkExecutor
) -> None:
    """Do the trials of `random_swap.run_swap_trials` on an initialized `state`, which is updated in place."""
    n_trials = len(removed_clusters)
    thread_states: dict[int, SwapState] = {}
    accepted: dict[int, Array] = {}  # trial index -> the buffer that it produced

    def run_trial(trial: int) -> None:
        if any(earlier < trial for earlier in list(accepted)):
            return
        thread_id = threading.get_ident()
        if thread_id not in thread_states:
            thread_states[thread_id] = random_swap.allocate_state(sample, state.n_clusters)
        trial_state = thread_states[thread_id]
        np.copyto(trial_state.buffer, state.buffer)
        swap = removed_clusters[trial : trial + 1], inserted_rows[trial : trial + 1]
        if random_swap.run_swap_trials(sample, trial_state, *swap, True):
            accepted[trial] = trial_state.buffer.copy()

    first_trial = 0
    while first_trial < n_trials:
        executor.run_tasks(run_trial, list(range(first_trial, n_trials)))
        if not accepted:
            return
        first_trial = min(accepted) + 1
        state.buffer[:] = accepted[first_trial - 1]
        accepted.clear()
