"""Cluster a Dask array on a local cluster. For a remote cluster, pass the scheduler's address to `Client`."""

import dask.array as da
import numpy as np
from distributed import Client
from sklearn.datasets import make_blobs

from xpmeans import KMeans

X = da.from_array(make_blobs(20_000, 8, centers=5, random_state=0)[0], chunks=(5_000, 8))
with Client(n_workers=2, processes=False, dashboard_address=None):
    model = KMeans(5, random_state=0).fit(X)
    print("Rows in each cluster:", np.bincount(model.labels_.compute()))
