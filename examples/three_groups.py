"""Select the number of Gaussian groups with choose_k, and save its curves as three_groups.png."""

import numpy as np

import xpmeans

rng = np.random.default_rng(0)
X = np.concatenate([rng.normal(center, 1, (500, 2)) for center in [(-3, -2), (4, -1), (0, 5)]])

choice = xpmeans.choose_k(X, ks=range(1, 11), random_state=0)
print(choice)
elbow_ax, silhouette_ax = choice.plot()
elbow_ax.figure.savefig("three_groups.png")
