"""Plots of clusterings. Each function takes `ax=` and returns the Matplotlib axes."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

__all__ = ["curves", "elbow", "radar", "scatter", "silhouette", "sizes"]

if TYPE_CHECKING or find_spec("matplotlib"):
    from xpmeans.plot._bars import silhouette, sizes
    from xpmeans.plot._curves import curves, elbow
    from xpmeans.plot._radar import radar
    from xpmeans.plot._scatter import scatter
else:
    # Raise on attribute access: an error at import would break tools that walk the package, such as help(xpmeans).
    def __getattr__(name: str) -> NoReturn:
        if name in __all__:
            hint = 'install the extra "plot": pip install "/path/to/xpmeans[plot]"'
            raise ImportError(f"xpmeans.plot.{name} needs Matplotlib; {hint}", name="matplotlib")
        raise AttributeError(f"module 'xpmeans.plot' has no attribute {name!r}")
