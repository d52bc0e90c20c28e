"""The queries that use fitted centers as an index."""

from typing import Any

from xpmeans._estimators.base import BaseKMeans
from xpmeans._kmeans import neighbors
from xpmeans._utils.array_api import Array


class NeighborsMixin(BaseKMeans):
    """Nearest-neighbor queries, for estimators whose `predict` returns the nearest center."""

    def find_nearest_centers(self, X: Any, n_neighbors: int = 1) -> tuple[Array, Array]:
        """Find the nearest centers of each row of `X`, without computing the whole matrix that `transform` returns.

        Parameters
        ----------
        X : matrix of shape (n_samples, n_features)
            Of any type that `predict` accepts. For a Dask array, the results are lazy.
        n_neighbors : int, default=1
            At most the number of clusters.

        Returns
        -------
        distances : array of shape (n_samples, n_neighbors)
            The distances of `transform`, in ascending order.
        indices : int32 array of shape (n_samples, n_neighbors)
            The clusters at those distances. The order is exact, with ties to the lowest index, so the first column
            equals `predict(X)`.

        Examples
        --------
        >>> from xpmeans import KMeans
        >>> distances, indices = KMeans.from_centers([[0], [4], [10]]).find_nearest_centers([[3], [7]], 2)
        >>> distances.tolist(), indices.tolist()
        ([[1.0, 3.0], [3.0, 3.0]], [[1, 0], [1, 2]])
        """
        matrix = self._adapt_inference_input(X)
        return neighbors.find_nearest_centers(
            matrix, self._numeric_centers, n_neighbors, self._get_inference_resources(), self._get_metric()
        )

    def find_nearest_samples(self, X: Any, n_neighbors: int = 1) -> tuple[Array, Array]:
        """Find the nearest rows of `X` for each center, whichever cluster they belong to.

        Parameters
        ----------
        X : matrix of shape (n_samples, n_features)
            Of any type that `predict` accepts. For a store or a Dask array, the results are NumPy arrays.
        n_neighbors : int, default=1
            At most `n_samples`.

        Returns
        -------
        distances : array of shape (n_clusters, n_neighbors)
            The distances of `transform`, in ascending order.
        indices : int64 array of shape (n_clusters, n_neighbors)
            The rows at those distances, counted from 0. The order is exact, with ties to the lowest index.

        Examples
        --------
        >>> from xpmeans import KMeans
        >>> distances, indices = KMeans.from_centers([[0], [10]]).find_nearest_samples([[9], [2], [1], [14]], 2)
        >>> distances.tolist(), indices.tolist()
        ([[1.0, 2.0], [1.0, 4.0]], [[2, 1], [0, 3]])
        """
        matrix = self._adapt_inference_input(X)
        return neighbors.find_nearest_samples(
            matrix, self._numeric_centers, n_neighbors, self._get_inference_resources(), self._get_metric()
        )
