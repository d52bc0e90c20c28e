"""The lowest few values of each row of a matrix, by insertion into a sorted list."""

import numpy as np

from xpmeans._backends.cpu.compiler import inline_function, kernel
from xpmeans._utils.array_api import Array

MAX_INSERTION_COUNT = 128  # insertion takes quadratic time in the count, so longer lists come from a full sort


def select_smallest(values: Array, count: int) -> Array:
    """Implement `Backend.select_smallest`."""
    if count > MAX_INSERTION_COUNT:
        return np.argsort(values, axis=1, stable=True)[:, :count]
    indices = np.empty((len(values), count), np.intp)
    _select_smallest(np.ascontiguousarray(values), np.empty(indices.shape), indices)
    return indices


@inline_function
def insert_neighbor(costs: Array, indices: Array, query: int, length: int, cost: float, index: int) -> None:
    """Insert a neighbor into row `query` of `costs` and `indices`, which holds `length` of them in ascending order.

    Ties go to the lower index. If the row is full, the last neighbor is dropped.
    """
    row = np.uintp(query)
    position = length
    while position:
        previous = row, np.uintp(position - 1)
        if costs[previous] < cost or (costs[previous] == cost and indices[previous] < index):
            break
        if position < costs.shape[1]:
            costs[row, np.uintp(position)], indices[row, np.uintp(position)] = costs[previous], indices[previous]
        position -= 1
    if position < costs.shape[1]:
        costs[row, np.uintp(position)], indices[row, np.uintp(position)] = cost, index


@kernel
def _select_smallest(values: Array, smallest: Array, indices: Array) -> None:
    """Select the lowest entries of each row of `values`, (n_rows, n_columns) float64.

    smallest, indices : (n_rows, count) float64 and intp, output: the ascending values, and their columns.
    """
    count = indices.shape[1]
    for row in range(len(values)):
        threshold = np.inf
        for column in range(values.shape[1]):
            if values[row, column] < threshold or column < count:
                insert_neighbor(smallest, indices, row, min(column, count), values[row, column], column)
                threshold = smallest[row, min(column, count - 1)]
