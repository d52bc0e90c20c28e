"""The values of `criterion`. They are outside `choosing`, which is slow to import, so that `cluster` can check them."""

from typing import Literal, get_args

Criterion = Literal["auto", "elbow", "silhouette", "calinski_harabasz", "davies_bouldin"]
CRITERIA = get_args(Criterion)
