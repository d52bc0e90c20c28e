"""Exact, fast k-means on any Array API namespace, with scikit-learn's interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from xpmeans._version import __version__
from xpmeans.exceptions import DeviceFallbackWarning

__all__ = [
    "BisectingKMeans",
    "DeviceFallbackWarning",
    "KMeans",
    "MiniBatchKMeans",
    "MixedKMeans",
    "MultiKMeans",
    "__version__",
    "choose_k",
    "cluster",
    "distances",
    "k_means",
    "kmeans_plusplus",
    "load",
    "metrics",
    "open_shards",
    "plot",
    "solvers",
]

if TYPE_CHECKING:
    from xpmeans import distances, metrics, plot, solvers
    from xpmeans._estimators import (
        BisectingKMeans,
        KMeans,
        MiniBatchKMeans,
        MixedKMeans,
        MultiKMeans,
        k_means,
        kmeans_plusplus,
    )
    from xpmeans._loading import load
    from xpmeans._validation.sources.files import open_shards
    from xpmeans.choosing import choose_k
    from xpmeans.tables import cluster
else:  # a type checker that sees a module-level `__getattr__` accepts every name, misspelled ones included

    def __getattr__(name: str) -> object:
        """Import an export on first use: scikit-learn takes most of a second to import, and `solvers` works without."""
        if name in ("distances", "metrics", "plot", "solvers"):
            return import_module(f"xpmeans.{name}")
        if name in __all__:
            package = {
                "choose_k": "choosing",
                "cluster": "tables",
                "load": "_loading",
                "open_shards": "_validation.sources.files",
            }.get(name, "_estimators")
            return getattr(import_module(f"xpmeans.{package}"), name)
        raise AttributeError(f"module 'xpmeans' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
