"""General utilities that do not depend on k-means."""
