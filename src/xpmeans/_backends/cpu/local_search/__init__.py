"""Kernels of the search for good centers: seeding a small sample, cluster splits, 2-means and random swap."""
