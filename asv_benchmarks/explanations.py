"""The explanations of `xpmeans.cluster`, which a result computes on first use."""

from dataclasses import replace

from sklearn.datasets import make_blobs

import xpmeans

ROW_COUNTS = {"small": 1_000, "large": 1_000_000}


class Explanations:
    params = (list(ROW_COUNTS),)
    param_names = ("size",)
    timeout = 300

    def setup(self, size: str) -> None:
        X, _ = make_blobs(ROW_COUNTS[size], 20, centers=8, cluster_std=5, random_state=0)
        self.explainer = xpmeans.cluster(X, 8).explainer

    def time_all_explanations(self, _: str) -> None:
        explainer = replace(self.explainer)  # without the cached results
        for name in "exemplars", "rules", "separation", "stability":
            getattr(explainer, name)
