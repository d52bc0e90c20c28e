"""The scikit-learn interface: each estimator validates its arguments, calls a solver and sets the fitted attributes."""

from xpmeans._estimators.bisecting import BisectingKMeans
from xpmeans._estimators.functions import k_means, kmeans_plusplus
from xpmeans._estimators.kmeans import KMeans
from xpmeans._estimators.minibatch import MiniBatchKMeans
from xpmeans._estimators.mixed import MixedKMeans
from xpmeans._estimators.multi import MultiKMeans

__all__ = ["BisectingKMeans", "KMeans", "MiniBatchKMeans", "MixedKMeans", "MultiKMeans", "k_means", "kmeans_plusplus"]
