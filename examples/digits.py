"""Cluster the 8 x 8 images of handwritten digits that ship with scikit-learn, without using their labels."""

import numpy as np
from sklearn.datasets import load_digits

from xpmeans import KMeans

X, digits = load_digits(return_X_y=True)
model = KMeans(10, random_state=0).fit(X)

print(f"{len(X)} images, inertia {model.inertia_:,.0f} after {model.n_iter_} iterations on the {model.device_}")
for cluster in range(model.n_clusters):
    counts = np.bincount(digits[model.labels_ == cluster])
    print(f"cluster {cluster}: {counts.sum():3} images, {counts.max() / counts.sum():4.0%} show a {counts.argmax()}")
