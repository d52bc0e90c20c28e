"""Plots of inertia and mean silhouette against the number of clusters."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from xpmeans._utils.array_api import Array
from xpmeans.plot._axes import create_axes, finalize_axes, get_or_create_axes
from xpmeans.plot._clusters import COLORS

MAX_RATIO_FOR_LINEAR_SCALE = 100  # on a linear axis, values below 1% of the maximum are indistinguishable from 0
MAX_TICKS = 16
PICK_LABELS = {"elbow": "Elbow", "silhouette": "Highest"}  # the legend label of the k that each method selects


@runtime_checkable
class ChoiceLike(Protocol):
    """The attributes that the plots read from the result of `xpmeans.choose_k`."""

    @property
    def ks(self) -> Sequence[int]: ...
    @property
    def scores(self) -> Mapping[str, Array]: ...
    @property
    def picks(self) -> Mapping[str, int]: ...
    @property
    def best_k(self) -> int: ...
    @property
    def silhouette_rows(self) -> int | None: ...


def elbow(choice: ChoiceLike, *, ax: Axes | None = None) -> Axes:
    """Draw the inertia against k, with the elbow and the recommended k marked.

    Parameters
    ----------
    choice : the result of `xpmeans.choose_k`
    ax : Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes
        The scale is logarithmic if the inertia spans more than a factor of 100.

    Examples
    --------
    >>> from xpmeans import choose_k, plot
    >>> choice = choose_k([[0], [1], [2], [10], [11], [12]], ks=range(1, 5), random_state=0)
    >>> plot.elbow(choice).get_xlabel()
    'Number of clusters, k'
    """
    _validate_choice(choice)
    ax = get_or_create_axes(ax)
    inertia = np.asarray(choice.scores["inertia"], dtype=float)
    positive_inertia = inertia[np.isfinite(inertia) & (inertia > 0)]
    use_log_scale = (
        len(positive_inertia) > 0 and positive_inertia.max() / MAX_RATIO_FOR_LINEAR_SCALE > positive_inertia.min()
    )
    if use_log_scale:
        if (inertia == 0).any():
            ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(positive_inertia.min())))
        else:
            ax.set_yscale("log")
        # Matplotlib's default labels are mathtext, which has no fallback for a font without a minus sign.
        ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    return _draw_score_curve(ax, choice, inertia, "elbow", "Inertia (log scale)" if use_log_scale else "Inertia")


def draw_silhouette_curve(choice: ChoiceLike, ax: Axes | None) -> Axes:
    """Draw the mean silhouette against k, with the maximum and the recommended k marked."""
    note = f"Estimated from {choice.silhouette_rows:,} rows" if choice.silhouette_rows else ""
    ax = get_or_create_axes(ax)
    return _draw_score_curve(ax, choice, choice.scores["silhouette"], "silhouette", "Mean silhouette", note)


def curves(choice: ChoiceLike, *, ax: Sequence[Axes] | None = None) -> tuple[Axes, Axes]:
    """Draw the elbow and silhouette curves side by side.

    Parameters
    ----------
    choice : the result of `xpmeans.choose_k`
    ax : pair of Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    pair of Axes

    Examples
    --------
    >>> from xpmeans import choose_k, plot
    >>> choice = choose_k([[0], [1], [2], [10], [11], [12]], ks=range(1, 5), random_state=0)
    >>> left, right = plot.curves(choice)
    >>> right.get_ylabel()
    'Mean silhouette'
    """
    _validate_choice(choice)
    width, height = rcParams["figure.figsize"]
    axes = np.ravel(create_axes((1.6 * width, 0.85 * height), ncols=2) if ax is None else np.asarray(ax, dtype=object))
    if len(axes) != 2 or not all(isinstance(item, Axes) for item in axes):
        raise ValueError(f"ax must be a pair of Matplotlib Axes, such as plt.subplots(1, 2)[1], not {ax!r}.")
    return elbow(choice, ax=axes[0]), draw_silhouette_curve(choice, axes[1])


def _validate_choice(choice: Any) -> None:
    if not isinstance(choice, ChoiceLike):
        raise ValueError(f"choice must be the result of xpmeans.choose_k, not {type(choice).__name__}.")


def _draw_score_curve(
    ax: Axes, choice: ChoiceLike, scores: Array, method: Literal["elbow", "silhouette"], y_label: str, note: str = ""
) -> Axes:
    """Draw `scores` against `choice.ks`, and mark the k that `method` selects and the recommended k."""
    ks, first_indices = np.unique(choice.ks, return_index=True)
    scores = np.asarray(scores, dtype=float)[first_indices]
    ax.plot(ks, scores, color=COLORS[0], marker="o", markersize=5 if len(ks) <= 40 else 2)
    if (selected_k := choice.picks.get(method)) is not None:
        style: dict[str, Any] = {"color": COLORS[2], "fillstyle": "none", "markersize": 14, "markeredgewidth": 2}
        ax.plot([selected_k], scores[ks == selected_k], "o", label=f"{PICK_LABELS[method]}: k = {selected_k}", **style)
    best_k = choice.best_k
    text_color = rcParams["text.color"]
    ax.axvline(best_k, color=text_color, linestyle="--", linewidth=1, zorder=1, label=f"Recommended: k = {best_k}")
    # Use the same x range for both curves, although the silhouette is undefined at k = 1.
    margin = max(0.5, (ks[-1] - ks[0]) / 25)
    ax.set_xlim(ks[0] - margin, ks[-1] + margin)
    ax.margins(y=0.08)
    if len(ks) <= MAX_TICKS and (np.diff(ks) * MAX_TICKS >= ks[-1] - ks[0]).all():
        ax.set_xticks(ks)
    else:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", alpha=0.3)
    ax.legend(loc="best", borderpad=0.7, labelspacing=0.7)
    return finalize_axes(ax, "Number of clusters, k", y_label, note)
