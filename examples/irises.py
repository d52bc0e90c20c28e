"""Cluster Fisher's irises, evaluate the clusters, and save a scatter plot and a radar chart as irises.png."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_iris

from xpmeans import KMeans, metrics, plot

iris = load_iris()
X, species = iris.data, iris.target_names[iris.target]
model = KMeans(3, random_state=0).fit(X)

print("External indices, against the species:", metrics.pair_counts(species, model.labels_))
for score_function in (
    metrics.rand_score,
    metrics.adjusted_rand_score,
    metrics.fowlkes_mallows_score,
    metrics.pair_jaccard_score,
    metrics.normalized_mutual_info_score,
):
    print(f"  {score_function.__name__:30}{score_function(species, model.labels_):8.3f}")
print("Internal indices, from the measurements alone:")
for score_function in (
    metrics.silhouette_score,
    metrics.dunn_score,
    metrics.davies_bouldin_score,
    metrics.calinski_harabasz_score,
):
    print(f"  {score_function.__name__:30}{score_function(X, model.labels_):8.3f}")

figure, (scatter_ax, radar_ax) = plt.subplots(1, 2, figsize=(13, 5), layout="constrained")
plot.scatter(X, model, ax=scatter_ax)
plot.radar(model, names=iris.feature_names, ax=radar_ax)
figure.savefig("irises.png")
