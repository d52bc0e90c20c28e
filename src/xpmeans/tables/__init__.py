"""Cluster a file or a data frame: labeled rows, centers in the original units, a report and a saved model."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__all__ = ["TableClustering", "TableModel", "cluster", "load"]

_REQUIRED_MODULES = "chardet", "jinja2", "matplotlib", "pandas", "pyarrow", "python_calamine", "xlsxwriter"


def require_extra() -> None:
    """Raise `ImportError` if a dependency of the `tables` extra is not installed."""
    for name in _REQUIRED_MODULES:
        if not find_spec(name):
            hint = 'install the extra "tables": pip install "/path/to/xpmeans[tables]"'
            raise ImportError(f"xpmeans.tables requires {name}; {hint}", name=name)


if TYPE_CHECKING:
    from xpmeans.tables._pipeline import cluster
    from xpmeans.tables._result import TableClustering, TableModel, load
else:
    # Hidden from type checkers, which would otherwise accept any misspelled name.
    def __getattr__(name: str) -> Any:
        """Import an exported name on first access."""
        if name not in __all__:
            raise AttributeError(f"module 'xpmeans.tables' has no attribute {name!r}")
        if not all(map(find_spec, _REQUIRED_MODULES)):
            # Defer the ImportError to the call, so that help(xpmeans) and `import *` work.
            return lambda *args, **kwargs: require_extra()
        module = import_module(f"xpmeans.tables.{'_pipeline' if name == 'cluster' else '_result'}")
        # Cached, because the find_spec calls take a tenth of the time of clustering a small table.
        return globals().setdefault(name, getattr(module, name))
