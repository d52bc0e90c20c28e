"""The plots of `xpmeans.plot`."""

import subprocess
import sys
import tracemalloc
from io import BytesIO
from itertools import combinations
from types import SimpleNamespace

import array_api_strict
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib import pyplot as plt
from matplotlib.colors import to_hex
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_samples

from xpmeans import KMeans, plot
from xpmeans.plot import _bars, _silhouette_sampling

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures_and_check_rc_params():
    initial_rc_params = dict(matplotlib.rcParams)
    yield
    plt.close("all")
    assert dict(matplotlib.rcParams) == initial_rc_params


def make_blobs(n_samples=120, n_features=4, n_clusters=3):
    rng = np.random.default_rng(0)
    labels = np.arange(n_samples) % n_clusters
    centers = 5 * rng.normal(size=(n_clusters, n_features))
    return centers[labels] + rng.normal(size=(n_samples, n_features)), labels


def make_choice(inertia=(20, 100, 40, 15), picks=None, silhouette_rows=None):
    """Return a stub of the result of `choose_k`, with unsorted `ks`."""
    scores = {"inertia": np.array(inertia, float), "silhouette": np.array([0.7, np.nan, 0.5, 0.4])}
    picks = {"elbow": 2, "silhouette": 3} if picks is None else picks
    return SimpleNamespace(ks=(3, 1, 2, 6), scores=scores, picks=picks, best_k=3, silhouette_rows=silhouette_rows)


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def get_points_and_centers(ax):
    return [np.asarray(collection.get_offsets()) for collection in ax.collections]


def sort_rows(points):
    return points[np.lexsort(points.T)]


def save_to_bytes(ax, image_format="png"):
    ax.figure.savefig(buffer := BytesIO(), format=image_format)
    return buffer.getvalue()


X, LABELS = make_blobs()
DATAFRAME = pd.DataFrame(X, columns=list("abcd"))


def test_curves_are_sorted_by_k_and_mark_selected_k():
    left, right = plot.curves(make_choice(silhouette_rows=5000))
    assert left.lines[0].get_xydata().tolist() == [[1, 100], [2, 40], [3, 20], [6, 15]]
    assert [ax.lines[1].get_xydata().tolist() for ax in (left, right)] == [[[2, 40]], [[3, 0.7]]]
    assert [ax.lines[2].get_xdata()[0] for ax in (left, right)] == [3, 3]
    assert get_texts(left.get_legend().get_texts()) == ["Elbow: k = 2", "Recommended: k = 3"]
    assert right.get_title("right") == "Estimated from 5,000 rows"


def test_curve_without_selected_k_marks_only_recommended_k():
    assert get_texts(plot.silhouette(make_choice(picks={})).get_legend().get_texts()) == ["Recommended: k = 3"]


@pytest.mark.parametrize(
    ("inertia", "scale"),
    [((2, 9, 4, 1), "linear"), ((2, 1e6, 40, 1), "log"), ((2, 1e6, 40, 0), "symlog"), ((0, 0, 0, 0), "linear")],
)
def test_elbow_y_limits_contain_every_inertia(inertia, scale):
    ax = plot.elbow(make_choice(inertia))
    assert ax.get_yscale() == scale
    assert ax.get_ylim()[0] < min(inertia) <= max(inertia) < ax.get_ylim()[1]


def test_sizes_accepts_any_hashable_labels():
    ax = plot.sizes([None, ("a", 1), ("a", 1), *["x"] * 2997])
    assert [bar.get_width() for bar in ax.patches] == [1, 2997, 2]
    assert get_texts(ax.get_yticklabels()) == ["None", "x", "('a', 1)"]
    assert get_texts(ax.texts) == ["1 (<0.1%)", "2,997 (99.9%)", "2 (<0.1%)"]


def test_silhouette_profiles_match_sorted_silhouettes():
    ax = plot.silhouette(X, LABELS, metric="manhattan")
    expected = silhouette_samples(X, LABELS, metric="manhattan")
    for label, band in enumerate(ax.collections[0].get_paths()):
        np.testing.assert_allclose(band.vertices[1:81:2, 0], np.sort(expected[label == LABELS])[::-1], atol=1e-6)
    assert get_texts(ax.texts) == [f"Mean: {expected.mean():.2f}"]
    assert not ax.get_title("right")


def test_sampled_silhouette_includes_every_cluster_and_weights_by_size(monkeypatch):
    monkeypatch.setattr(_bars, "MAX_ROWS_FOR_EXACT_SILHOUETTES", 500)
    monkeypatch.setattr(_silhouette_sampling, "N_SAMPLED_ROWS", 150)
    rows, labels = make_blobs(1500, 4, 2)
    labels[:30] = 2  # a cluster with low silhouettes that is overrepresented in the sample
    rows[61] = 99
    labels[61] = 3
    ax = plot.silhouette(rows, labels)
    assert ax.lines[-1].get_xdata()[0] == pytest.approx(silhouette_samples(rows, labels).mean(), abs=0.02)
    assert get_texts(ax.get_yticklabels()) == ["0", "1", "2", "3"]
    assert ax.get_title("right") == "Estimated from 178 of 1,500 rows"


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1e9), (1e120, 0), (1e-120, 0)])
def test_scatter_defaults_to_principal_components(scale, shift):
    pca = PCA(2).fit(X)
    ax = plot.scatter(X * scale + shift, LABELS)
    points, centers = get_points_and_centers(ax)
    np.testing.assert_allclose(sort_rows(points) / scale, sort_rows(pca.transform(X)), atol=1e-5)
    np.testing.assert_allclose(centers / scale, pca.transform(DATAFRAME.groupby(LABELS).mean().to_numpy()), atol=1e-5)
    assert f"({pca.explained_variance_ratio_[1]:.1%} of variance)" in ax.get_ylabel()


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("columns", [("c", "a"), (-3, 0)])
def test_scatter_ignores_unselected_columns(library, columns):
    dataframe = library.DataFrame(
        {"a": X[:, 0], "b": X[:, 1] * np.nan, "c": X[:, 2], "d": X[:, 3], "e": ["x"] * len(X)}
    )
    ax = plot.scatter(dataframe, LABELS, columns=columns)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    np.testing.assert_array_equal(sort_rows(get_points_and_centers(ax)[0]), sort_rows(X[:, [2, 0]]))


def test_scatter_matches_model_centers_by_column_name_and_label():
    model = SimpleNamespace(labels_=LABELS * 2, cluster_centers_=X[:5], feature_names_in_=np.array(list("dcba")))
    np.testing.assert_array_equal(
        get_points_and_centers(plot.scatter(DATAFRAME, model, columns=(0, 1)))[1], X[:5:2, :1:-1]
    )
    np.testing.assert_allclose(get_points_and_centers(plot.scatter(X, model))[1], PCA(2).fit(X).transform(X[:5:2]))
    np.testing.assert_array_equal(
        get_points_and_centers(plot.scatter(X[:, :2], LABELS + 1, centers=X[:3, :2]))[1], X[:3, :2]
    )


def test_scatter_of_one_column_is_strip_plot():
    points, centers = get_points_and_centers(plot.scatter([[1], [2], [9], [4]], [0, 0, 1, -1]))
    assert sort_rows(points.round()).tolist() == [[4, 0], [1, 1], [2, 1], [9, 2]]
    assert centers.tolist() == [[1.5, 1], [9, 2]]


@pytest.mark.parametrize("rows", [np.ones((1, 3)), np.zeros((4, 3)), np.eye(3, dtype=bool), np.ones((2, 2), np.uint8)])
def test_scatter_handles_degenerate_input(rows):
    points, centers = get_points_and_centers(plot.scatter(rows, [0] * len(rows)))
    assert len(points) == len(rows)
    np.testing.assert_allclose(centers, [points.mean(axis=0)], atol=1e-12)


@pytest.mark.parametrize("columns", [None, (3, 1)])
def test_scatter_of_non_default_device_matches_numpy(columns):
    rows, labels = (array_api_strict.asarray(array, device=array_api_strict.Device("device1")) for array in (X, LABELS))
    actual = get_points_and_centers(plot.scatter(rows, labels, columns=columns))
    expected = get_points_and_centers(plot.scatter(X, LABELS, columns=columns))
    np.testing.assert_allclose(np.vstack(actual), np.vstack(expected))


def test_sampled_scatter_keeps_outliers_and_small_clusters_and_bounds_file_size():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1_000_000, 2), np.float32)
    labels = np.arange(1_000_000) // 500_000
    rows[7] = (90, -90)
    labels[10:15] = 2
    ax = plot.scatter(rows, labels)
    points = get_points_and_centers(ax)[0]
    colors = ax.collections[0].get_facecolors()
    assert [90, -90] in points.tolist()
    np.testing.assert_array_equal(sort_rows(points[-5:]), sort_rows(rows[10:15]))
    # The two large clusters are interleaved in the drawing order.
    assert np.unique(colors[-1005:-5], axis=0, return_counts=True)[1].min() > 400
    assert ax.get_title("right") == f"{len(points):,} of 1,000,000 rows drawn"
    assert len(save_to_bytes(ax, "svg")) < 300_000


def test_scatter_does_not_convert_whole_input_to_float64():
    rows = np.random.default_rng(0).integers(256, size=(200_000, 256), dtype=np.uint8)
    tracemalloc.start()
    plot.scatter(rows, rows[:, 0] % 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * rows.nbytes


def test_cluster_style_is_consistent_across_plots():
    def get_styles(lines):
        return [(to_hex(line.get_color()), line.get_marker()) for line in lines]

    rows, labels = make_blobs(200, 3, 50)
    expected = get_styles(plot.radar(rows[:50]).lines)
    assert len(set(expected)) == 50
    assert get_styles(plot.sizes(labels).lines) == get_styles(plot.silhouette(rows, labels).lines[:50]) == expected
    ax = plot.scatter(rows[[3, 41]], [3, 41], columns=(0, 1))
    assert get_styles(ax.get_legend().legend_handles) == [expected[3], expected[41]]
    assert {to_hex(color) for color in ax.collections[0].get_facecolors()} == {expected[3][0], expected[41][0]}


@pytest.mark.parametrize("polar", [True, False])
def test_radar_normalizes_each_spoke_and_labels_its_range(polar):
    centers = pd.DataFrame({"a": [3, -1, 1], "b": [1e6 + 1, 1e6, 1e6], "c": [7, 7, 7]}, index=["z", "x", "y"])
    ax = plt.subplot(polar=polar)
    assert plot.radar(centers, ax=ax) is ax
    radii = [line.get_ydata() if polar else np.hypot(*line.get_data()) for line in ax.lines]
    np.testing.assert_allclose(radii, [[0.2, 0.2, 0.6, 0.2], [0.6, 0.2, 0.6, 0.6], [1, 1, 0.6, 1]])
    assert get_texts(ax.texts) == ["a\n\N{MINUS SIGN}1 to 3", "b\n1,000,000 to 1,000,001", "c\n7"]
    assert get_texts(ax.get_legend().get_texts()) == ["x", "y", "z"]


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (50, 8), (4, 500)])
def test_radar_labels_and_legend_are_disjoint_and_inside_figure(shape):
    ax = plot.radar(make_blobs(*shape, 1)[0])
    ax.figure.draw_without_rendering()
    assert len(ax.texts) == min(shape[1], 32)
    legend, *labels = (artist.get_window_extent() for artist in (ax.get_legend(), *ax.texts))
    assert not legend.count_overlaps(labels)
    assert all(ax.figure.bbox.contains(*corner) for box in (legend, *labels) for corner in box.get_points())


@pytest.mark.parametrize("n_clusters", [50, 300])
def test_cluster_labels_do_not_overlap(n_clusters):
    rows, labels = make_blobs(600, 2, n_clusters)
    for ax in plot.sizes(labels), plot.silhouette(rows, labels), plot.scatter(rows, labels):
        ax.figure.draw_without_rendering()
        names = ax.get_yticklabels() if ax.get_ylabel() == "Cluster" else ax.texts
        assert not any(a.overlaps(b) for a, b in combinations([name.get_window_extent() for name in names], 2))


def test_user_text_is_not_parsed_as_mathtext():
    names = np.array(["$\\oops$", "_hidden", "100%"])[LABELS]
    dataframe = pd.DataFrame(X[:, :2], columns=["$\\x$", "$5 to $9"])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        for ax in plot.scatter(dataframe, names), plot.radar(dataframe.groupby(names).mean()), plot.sizes(names):
            ax.yaxis.reset_ticks()
            svg = save_to_bytes(ax, "svg").decode()
            assert all(f">{name}<" in svg for name in [*names[:3], *(dataframe.columns if ax.get_legend() else [])])


def write_font(path, characters):
    """Write a TrueType font that has glyphs only for `characters`, and return its path."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((0, 700))
    pen.lineTo((700, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    glyphs = dict.fromkeys([".notdef", "shape"], pen.glyph())
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "shape"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (800, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2(sTypoAscender=800, sTypoDescender=-200)
    builder.setupPost()
    builder.save(path)
    return str(path)


def test_uncached_font_is_found_and_applies_when_figure_is_saved(tmp_path, monkeypatch):
    """A missing glyph would emit a warning, which the test configuration turns into an error."""
    bundled_fonts = [entry for entry in font_manager.fontManager.ttflist if matplotlib.get_data_path() in entry.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled_fonts)
    monkeypatch.delenv("MPL_IGNORE_SYSTEM_FONTS", raising=False)
    (tmp_path / "corrupt.ttf").write_text("no font")
    font_paths = [str(tmp_path / "corrupt.ttf"), write_font(tmp_path / "Uncached.ttf", "温度华北南东")]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: font_paths)
    font_manager.fontManager.addfont(write_font(tmp_path / "NoMinusSign.ttf", map(chr, range(32, 127))))
    dataframe = pd.DataFrame(-np.abs(X[:, :2]), columns=["温", "度"])
    names = np.array(["华北", "华南", "华东"])[LABELS]
    with matplotlib.rc_context({"font.family": "NoMinusSign"}):
        for ax in plot.scatter(dataframe, names), plot.radar(dataframe.groupby(names).mean()), plot.sizes(names):
            ax.xaxis.reset_ticks()
            ax.yaxis.reset_ticks()
            save_to_bytes(ax)
            assert ax.title.get_fontfamily() == ["NoMinusSign", "DejaVu Sans", "Uncached"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.scatter(X, LABELS[1:]), "labels has length 119, but X has 120"),
        (lambda: plot.scatter(DATAFRAME.replace(X[5, 2], np.inf), LABELS), "infinity at row 5, column 2"),
        (
            lambda: plot.scatter(DATAFRAME.replace(X[5, 2], np.inf), LABELS, columns="c"),
            r"'c'\]\] has infinity at row 5",
        ),
        (lambda: plot.scatter(DATAFRAME, LABELS, columns=("a", "z")), "no column 'z'"),
        (lambda: plot.scatter(X, LABELS, columns=(0, 4)), "no column 4; it has 4"),
        (lambda: plot.scatter(X, LABELS, columns=(0, 1, 2)), "one or two"),
        (lambda: plot.scatter(X, LABELS, centers=X[:2]), "2 rows, but labels has 3 clusters"),
        (lambda: plot.scatter(X, LABELS, centers=X[:3, :3]), "3 columns, but X has 4"),
        (lambda: plot.scatter(DATAFRAME, LABELS, centers=DATAFRAME.iloc[:3, 1:]), "centers have no column 'a'"),
        (lambda: plot.scatter(X, KMeans()), "fit it first"),
        (lambda: plot.silhouette(X), "labels is required"),
        (lambda: plot.silhouette(X, [0] * len(X)), "labels"),
        (lambda: plot.silhouette(make_choice(), LABELS), "labels must be None"),
        (lambda: plot.radar([[1, np.inf]]), "centers has infinity at row 0, column 1"),
        (lambda: plot.radar(X[:3], names=["a"]), "names has length 1"),
        (lambda: plot.radar(X[:3], names="abcd"), "names must be a sequence"),
        (lambda: plot.radar(DATAFRAME.iloc[[0, 0]]), "duplicate value 0"),
        (lambda: plot.sizes([]), "empty"),
        (lambda: plot.sizes([0, np.nan]), "NaN at row 1"),
        (lambda: plot.sizes([0], ax=[]), "ax must be one"),
        (lambda: plot.elbow(X), "result of xpmeans.choose_k"),
        (lambda: plot.curves(make_choice(), ax=[1, 2]), "pair"),
    ],
)
def test_invalid_input_raises_without_creating_figure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not plt.get_fignums()


def test_import_error_without_matplotlib_names_plot_extra():
    code = "import sys; sys.modules['matplotlib'] = None; import xpmeans.plot; print('imported'); xpmeans.plot.sizes"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "ImportError" in result.stderr
    assert "xpmeans[plot]" in result.stderr
