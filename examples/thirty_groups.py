"""Fit 30 generated groups with scikit-learn and xpmeans, choose k, and save the README's thirty_groups.png."""

import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.axes import Axes
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import qmc
from sklearn import cluster

import xpmeans

rng = np.random.default_rng(0)
means = qmc.PoissonDisk(2, radius=0.145, seed=rng).fill_space()[:30]
X = np.concatenate([rng.normal(mean, 0.021, (rng.integers(80, 240), 2)) for mean in means])


def find_errors(centers: np.ndarray) -> dict[str, np.ndarray]:
    """Return the centers that are nearest to several groups, and the means that are nearest to several centers."""
    distances = cdist(centers, means)
    groups_per_center, centers_per_group = (np.bincount(distances.argmin(axis), minlength=30) for axis in (0, 1))
    return {"merged": centers[groups_per_center > 1], "split": means[centers_per_group > 1]}


def recovers_all_groups(centers: np.ndarray) -> bool:
    return not any(map(len, find_errors(centers).values()))


def plot_clusters(ax: Axes, title: str, model: cluster.KMeans | xpmeans.KMeans) -> None:
    centers = model.cluster_centers_
    x_ranks = centers[:, 0].argsort().argsort()
    ax.scatter(*X.T, s=5, linewidths=0, c=colormaps["tab10"](x_ranks[model.labels_] % 10), alpha=0.7)
    ax.scatter(*centers.T, s=30, c="black", edgecolors="white")
    for error_type, positions in find_errors(centers).items():
        ax.scatter(
            *positions.T, s=2600 if error_type == "merged" else 1100, c="none", edgecolors="crimson", linewidths=1.8
        )
    ax.set(title=title, xticks=[], yticks=[], aspect="equal")
    ax.set_xlabel("Every group found" if recovers_all_groups(centers) else "Ringed: groups merged or split")


pyplot.rcParams.update({"font.size": 12, "axes.edgecolor": "0.75", "figure.constrained_layout.h_pad": 0.1})
figure, (sklearn_ax, xpmeans_ax, silhouette_ax) = pyplot.subplots(ncols=3, figsize=(12, 4.3), layout="constrained")

success_counts = {}
for ax, name, KMeans in (sklearn_ax, "sklearn.cluster", cluster.KMeans), (xpmeans_ax, "xpmeans", xpmeans.KMeans):
    models = [KMeans(30, random_state=seed).fit(X) for seed in range(20)]
    success_counts[name] = sum(recovers_all_groups(model.cluster_centers_) for model in models)
    print(f"{name} finds every group with {success_counts[name]} of 20 seeds")
    plot_clusters(ax, f"{name}.KMeans(30)", models[0])

choice = xpmeans.choose_k(X, ks=range(10, 51), random_state=0)
xpmeans.plot.silhouette(choice, ax=silhouette_ax).set(title="xpmeans.choose_k", ylim=(0.33, 0.8))

figure.savefig("thirty_groups.png", dpi=110)
Image.open("thirty_groups.png").quantize().save("thirty_groups.png", optimize=True)  # a palette PNG is much smaller
