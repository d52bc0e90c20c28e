"""Distances between rows, and between the categories of a categorical feature."""

from xpmeans.distances._pairwise import pairwise_distances
from xpmeans.distances._value_difference import vdm

__all__ = ["pairwise_distances", "vdm"]
