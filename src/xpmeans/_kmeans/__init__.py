"""The k-means algorithms, written once for every backend."""
