"""Select the number of clusters."""

from xpmeans.choosing._choice import Choice
from xpmeans.choosing._choose import choose_k

__all__ = ["Choice", "choose_k"]
