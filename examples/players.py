"""Cluster generated basketball statistics, and save a scatter plot and a radar chart of the centers as players.png."""

import numpy as np
import pandas as pd
from matplotlib import pyplot

import xpmeans

# The mean of each column for three roles: scorers, reserves and post players.
MEANS = {
    "points": [22, 7, 10],
    "rebounds": [5, 2.5, 10],
    "assists": [6, 1.5, 1.5],
    "three-point rate": [0.37, 0.34, 0.1],
}
rng = np.random.default_rng(0)
roles = rng.choice(3, 240, p=[0.3, 0.5, 0.2])
players = pd.DataFrame({name: np.take(means, roles) * rng.gamma(40, 1 / 40, 240) for name, means in MEANS.items()})

result = xpmeans.cluster(players.round(2), scale="minmax")
print(result)

scatter_ax, radar_ax = pyplot.subplots(ncols=2, figsize=(12, 5), layout="constrained")[1]
xpmeans.plot.scatter(players, result.labels, columns=["points", "rebounds"], ax=scatter_ax)
xpmeans.plot.radar(result.centers, ax=radar_ax)
pyplot.savefig("players.png")
