"""The HTML report: its source, and its behavior in headless Chromium."""

import json
import re
import shutil
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.spatial.distance import pdist
from sklearn import metrics
from sklearn.datasets import load_iris, make_blobs
from sklearn.decomposition import PCA

import xpmeans
from xpmeans.plot import _fonts
from xpmeans.tables._explanations import stability
from xpmeans.tables._report import distributions, render_report, validity

BROWSER_PATH = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome", "chrome"])), None)
BROWSER_ARGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LAPTOP_VIEWPORT = {"width": 1280, "height": 800}
PHONE_VIEWPORT = {"width": 360, "height": 740}
HTML_LIKE_TEXT = "<b id=injected>$a_{$ width"
SPECIAL_STRINGS = [
    HTML_LIKE_TEXT,
    "</script></style></title><i id=injected>",
    "\" id=\"injected\" ' id='injected' &amp;",
    "{{ 7 * 7 }} {% if %}",
    "nul\x00 escape\x1b line\n override\u202e",
    "long" * 5000,
]


@pytest.fixture(autouse=True)
def limit_resamples(monkeypatch):
    monkeypatch.setattr(stability, "MAX_RESAMPLES", 2)


def make_blobs_table(n_rows, n_columns, k, names=None):
    X, _ = make_blobs(n_rows, n_columns, centers=k, cluster_std=3, random_state=0)
    return pd.DataFrame(X, columns=names or [f"x{index}" for index in range(n_columns)])


def cluster_blobs(n_rows, n_columns, k, **options):
    return xpmeans.cluster(make_blobs_table(n_rows, n_columns, k), k, effort="plain", **options)


@pytest.fixture(scope="module")
def iris_table():
    table = pd.DataFrame(load_iris().data, columns=["花萼长度", "花萼宽度", "petal length", "petal width"])
    return table.assign(plant=[f"鸢尾 {index}" for index in range(150)])


@pytest.fixture(scope="module")
def iris_result(iris_table):
    return xpmeans.cluster(iris_table, 3, scale=None)


@pytest.fixture(scope="module")
def iris_html(iris_result):
    return render_report(iris_result.explainer)


@pytest.fixture(scope="module")
def auto_k_result():
    X, _ = make_blobs(300, centers=[[0, 0], [8, 0], [4, 7]], random_state=0)
    return xpmeans.cluster(pd.DataFrame(X + 1000, columns=["密度", "含糖率"]), range(2, 7))


@pytest.fixture(scope="module")
def browser():
    if BROWSER_PATH is None:
        pytest.skip("no chromium or chrome on PATH; ci/browser installs one")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH, args=BROWSER_ARGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a report from a file.

    The page must request no other resource, log nothing, and fit the width of both viewports.
    """
    path = tmp_path / "report.html"
    request_urls = []
    console_messages = []
    pages = []

    def open_page(html, **options):
        path.write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.on("pageerror", console_messages.append)
        page.goto(path.as_uri())
        for size in PHONE_VIEWPORT, LAPTOP_VIEWPORT:
            page.set_viewport_size(size)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        return page

    yield open_page
    for page in pages:
        page.close()
    assert {url for url in request_urls if not url.startswith("data:")} == {path.as_uri()}
    assert not console_messages


def get_vertex(page, cluster, spoke_index):
    return page.locator(f'.vertices[data-cluster="{cluster}"] > g').nth(spoke_index)


def get_tooltip_text(page, selector="#tooltip"):
    return " ".join(page.locator(selector).inner_text().split()) if page.locator(selector).is_visible() else None


def hover_scatter_marker(page, index):
    """Move the mouse to the center of a marker that Matplotlib drew, and return the tooltip's text."""
    page.locator("#scatter-plot").scroll_into_view_if_needed()
    page.evaluate("new Promise(requestAnimationFrame)")  # scrolling hides the tooltip
    box = page.locator("#scatter-PathCollection_1").locator("> path, use").nth(index).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return get_tooltip_text(page, "#row-tooltip")


def get_edge_midpoint(page, cluster):
    """Return the viewport position halfway between two vertices of the cluster's polygon."""
    page.locator(".radar-chart").scroll_into_view_if_needed()
    boxes = [get_vertex(page, cluster, spoke_index).bounding_box() for spoke_index in (2, 3)]
    return np.mean([[box["x"] + box["width"] / 2, box["y"] + box["height"] / 2] for box in boxes], axis=0).tolist()


def test_report_shows_title_sizes_and_centers(open_report, iris_html):
    page = open_report(iris_html)
    assert page.title() == page.inner_text("h1") == "3 clusters in the table"
    assert page.inner_text("#sizes tbody tr").split()[:3] == ["0", "62", "41%"]
    assert page.inner_text("#centers tbody tr").split() == ["花萼长度", "5.90", "5.01", "6.85"]
    assert "k = 3 was specified" in page.inner_text("#choice")
    assert "Euclidean" not in page.inner_text("#validity")


def test_report_shows_explanations_medians_and_loadings(open_report, iris_table, iris_result, iris_html):
    page = open_report(iris_html)
    assert page.locator("#sizes b").all_inner_texts() == iris_result.cluster_names
    assert page.locator("#profile code").all_inner_texts() == iris_result.rules["rule"].tolist()
    assert page.locator("#profile bdi").all_inner_texts() == iris_result.exemplars["name"].tolist()
    assert f"well separated (silhouette {iris_result.silhouette:.2f})" in page.inner_text("#verdicts")
    features = iris_table.drop(columns="plant")
    quartiles = features.groupby(iris_result.labels).quantile([0.5, 0.25, 0.75]).to_numpy().T.ravel()
    shown = " ".join(page.locator("#distributions td.number-cell").all_inner_texts()).replace("to", "").split()
    assert list(map(float, shown)) == pytest.approx(quartiles, abs=0.006)
    loadings = sorted(PCA(1).fit(features).components_[0], key=abs, reverse=True)
    shown = page.locator("#loadings article").first.locator(".number-cell").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(loadings, abs=0.006)


@pytest.mark.parametrize("columns", [["x"], ["x", "y"], ["x", "y", "z"]])
def test_hover_names_each_row_in_scatter(open_report, columns):
    table = pd.DataFrame({"x": [0, 2, 3, 7, 10.0], "y": [1, 4, 0, 9, 5.0], "z": [2, 0, 1, 8, 9.0]})[columns]
    names = ["Åland", "中国", *SPECIAL_STRINGS[:3]]
    result = xpmeans.cluster(table.assign(country=names), 2)
    page = open_report(render_report(result.explainer))
    expected = {f"{name} Cluster {label}" for name, label in zip(names, result.labels, strict=True)}
    assert {hover_scatter_marker(page, index) for index in range(5)} == expected
    assert page.locator("#injected").count() == 0
    rows = json.loads(page.get_attribute("#scatter-plot", "data-rows"))
    assert [row[3] for row in rows] == names
    assert min(rows)[3] == names[0]  # the leftmost
    page.mouse.move(0, 0)
    assert get_tooltip_text(page, "#row-tooltip") is None


def test_radar_spokes_share_one_scale_of_standard_deviations():
    table = pd.DataFrame(
        {"large": np.repeat([8.7, 47.4], 20), "small": np.tile([60, 73], 20) + np.repeat([0, 0.6], 20)}
    )
    html = render_report(xpmeans.cluster(table, 2, scale=None).explainer)
    vertices = re.findall(r'translate\((\S+) (\S+)\)scale\(1.3\)" data-value', html)
    radii = np.linalg.norm(np.array(vertices, float), axis=1).reshape(2, 2)
    expected = np.array([47.4 - 8.7, 0.6]) / table.std(ddof=0).to_numpy()
    assert abs(radii[0] - radii[1]) == pytest.approx(12 * expected, abs=0.03)


def test_report_lists_outliers_by_name_and_column(open_report, iris_table):
    table = iris_table.copy()
    table.loc[7, "petal width"] = 4e4
    table.loc[90, "花萼长度"] = -1e30
    page = open_report(render_report(xpmeans.cluster(table, 3).explainer))
    rows = [row.split("\t") for row in page.locator("#outliers tbody tr").all_inner_texts()]
    assert [(row[0], *row[2:4]) for row in rows] == [
        ("鸢尾 90", "花萼长度", "-1.00e+30"),
        ("鸢尾 7", "petal width", "40,000"),
    ]
    assert "e+30" not in page.inner_text("#distributions")


def test_weighted_quartiles_are_those_of_repeated_values():
    values = np.random.default_rng(0).random(30)
    counts = np.arange(30) % 4 + 1
    expected = np.quantile(values.repeat(counts), [0.25, 0.5, 0.75], method="inverted_cdf")
    assert distributions.compute_quartiles(values, counts / 4) == expected.tolist()


def test_tooltip_shows_original_units_on_hover_and_focus(open_report, iris_html):
    page = open_report(iris_html)
    assert get_tooltip_text(page) is None
    get_vertex(page, 1, 2).hover()
    assert get_tooltip_text(page) == "petal length Cluster 0 4.39 Cluster 1 1.46 Cluster 2 5.74"
    page.mouse.move(*get_edge_midpoint(page, 2))
    assert get_tooltip_text(page) == "Cluster 2 花萼长度 6.85 花萼宽度 3.07 petal length 5.74 petal width 2.07"
    page.mouse.move(0, 0)
    assert get_tooltip_text(page) is None
    page.focus('button[data-cluster="0"]')
    page.keyboard.press("Tab")
    assert get_tooltip_text(page).startswith("Cluster 1 花萼长度 5.01")
    page.keyboard.press("Enter")
    expect(get_vertex(page, 1, 0)).to_be_hidden()


def test_click_toggles_cluster_visibility(open_report, iris_html):
    page = open_report(iris_html)

    def get_visibility():
        return [polygon.is_visible() for polygon in page.locator(".cluster-polygon").all()]

    page.click('button[data-cluster="0"]')
    assert get_visibility() == [False, True, True]
    assert page.get_attribute('button[data-cluster="0"]', "aria-pressed") == "false"
    page.mouse.click(*get_edge_midpoint(page, 2))
    assert get_visibility() == [False, True, False]
    page.click('button[data-cluster="2"]')
    assert get_visibility() == [False, True, True]
    page.click("text=Show all")
    assert get_visibility() == [True, True, True]


def test_tap_on_vertex_shows_tooltip_without_hiding_cluster(open_report, iris_html):
    page = open_report(iris_html, has_touch=True)
    get_vertex(page, 1, 2).tap()
    assert "Cluster 1 1.46" in get_tooltip_text(page)
    expect(get_vertex(page, 1, 2)).to_be_visible()
    page.tap("#radar h2")
    assert get_tooltip_text(page) is None


@pytest.mark.parametrize(
    "names", [SPECIAL_STRINGS, SPECIAL_STRINGS[:2], SPECIAL_STRINGS[4:]], ids=["projected", "markup", "unprintable"]
)
def test_user_text_is_escaped(open_report, names):
    table = make_blobs_table(60, len(names), 3, names).assign(name=[f"{HTML_LIKE_TEXT} {index}" for index in range(60)])
    if len(names) > 2:
        table[HTML_LIKE_TEXT + "!"] = np.resize(SPECIAL_STRINGS, 60)
    explainer = xpmeans.cluster(table, 3, exclude="name", columns=list(range(table.shape[1]))).explainer
    notes = [*SPECIAL_STRINGS[:5], "lone\ud800"]
    explainer.table = replace(
        explainer.table, summary=replace(explainer.table.summary, source_name=SPECIAL_STRINGS[1], notes=notes)
    )
    html = render_report(explainer)
    assert "&lt;b id=injected&gt;" in html
    assert "<b id=injected>" not in html
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]|(long){30}", html)
    assert not re.search(r"""<[^>]*\b(src|href)=(?!"data:|"#)""", html)
    page = open_report(html)
    page.hover('button[data-cluster="0"]')
    assert page.locator("#injected").count() == 0
    assert page.locator("script").count() == 1
    assert page.locator("#notes li").all_inner_texts()[:4] == SPECIAL_STRINGS[:4]
    assert (HTML_LIKE_TEXT if HTML_LIKE_TEXT in names else r"nul\x00 escape\x1b") in get_tooltip_text(page)


def test_chinese_text_is_preserved_without_matplotlib_cjk_font(open_report, auto_k_result, monkeypatch):
    monkeypatch.setattr(_fonts, "CJK_FAMILIES", ())
    monkeypatch.setattr(_fonts, "_iter_installed_fonts", list)
    page = open_report(render_report(auto_k_result.explainer))
    assert {"密度", "含糖率", "1004"} <= set(page.locator("#scatter text").all_text_contents())
    assert page.locator(".spoke-label b").all_inner_texts() == ["密度", "含糖率"]
    font_family_script = "element => getComputedStyle(element).fontFamily"
    assert page.locator("#scatter text").first.evaluate(font_family_script) == page.locator("h1").evaluate(
        font_family_script
    )
    assert "Best k: 3 (tried 2 to 6)" in page.inner_text("#choice")
    assert page.locator("#choice svg").count() == 2
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))


def cluster_categories():
    return xpmeans.cluster(pd.DataFrame({"色泽": ["青绿", "乌黑", None] * 5, "根蒂": ["蜷缩", "稍蜷", "硬挺"] * 5}), 3)


def cluster_sparse_mixed_table():
    table = make_blobs_table(300, 3, 3).assign(city=["Lima"] * 30 + [f"city {index}" for index in range(270)])
    return xpmeans.cluster(table, 3, columns=list(table), categorical_metric="overlap", effort="plain", n_init=1)


def cluster_with_empty_clusters():
    """Under the cosine metric, these rows have only two directions."""
    X = np.tile([[1.0, 0, 0], [0, 1, 1], [np.nan] * 3], (20, 1)) * 2.0 ** np.arange(60)[:, None]
    return xpmeans.cluster(X, 4, metric="cosine", scale=None)


def cluster_weighted_rows_with_missing_values():
    table = make_blobs_table(60, 3, 2).assign(weight=np.arange(60) % 3)
    table.loc[::5, "x1"] = np.nan
    return xpmeans.cluster(table, 2, weights="weight")


# Each case is (result_factory, n_spokes, n_polygons, expected_text).
SHAPE_CASES = {
    "1 column": (lambda: cluster_blobs(60, 1, 2), 1, 2, "The values are in the original units"),
    "25 columns": (lambda: cluster_blobs(300, 25, 15), 25, 15, "15 clusters"),
    "500 columns": (lambda: cluster_blobs(300, 500, 100), 32, 100, "32 of 500 numeric columns"),
    "1 cluster": (lambda: cluster_blobs(60, 3, 1), 3, 1, "not defined when there is only one cluster"),
    "singleton clusters": (lambda: cluster_blobs(120, 3, 120), 3, 100, "when every cluster has only one row"),
    "empty and unassigned": (cluster_with_empty_clusters, 3, 2, "No cluster for 20 more rows"),
    "cosine": (lambda: cluster_blobs(60, 3, 2, metric="cosine"), 3, 2, "use the cosine distance"),
    "weights and NaN": (cluster_weighted_rows_with_missing_values, 3, 2, "use the row weights"),
    "sparse": (cluster_sparse_mixed_table, 3, 3, "Lima"),
    "only categories": (cluster_categories, 0, 0, "There is no radar"),
}


@pytest.mark.parametrize(
    ("result_factory", "n_spokes", "n_polygons", "expected_text"), SHAPE_CASES.values(), ids=SHAPE_CASES
)
def test_page_size_is_bounded_for_any_input_shape(open_report, result_factory, n_spokes, n_polygons, expected_text):
    html = render_report(result_factory().explainer)
    assert len(html) < 2e6
    assert not re.search(r"\b(nan|None)\b", html)
    page = open_report(html)
    assert (page.locator(".spoke-label").count(), page.locator(".cluster-polygon").count()) == (n_spokes, n_polygons)
    assert expected_text in page.inner_text("body")


def test_radar_colors_match_scatter_with_empty_clusters():
    html = render_report(cluster_with_empty_clusters().explainer)
    polygon_colors = set(re.findall(r'class="cluster-polygon"[^>]* color="(#\w+)"', html))
    assert polygon_colors == set(re.findall(r"fill: (#\w+); fill-opacity: 0.85", html))
    assert polygon_colors < set(re.findall(r'id="marker-\d"[^>]* fill="(#\w+)"', html))


def test_report_ignores_and_preserves_rc_params(auto_k_result):
    html = render_report(auto_k_result.explainer)
    with matplotlib.rc_context({"text.color": "white", "svg.image_inline": False, "font.size": 30}):
        initial_rc_params = matplotlib.rcParams.copy()
        assert render_report(auto_k_result.explainer) == html
        assert dict.__eq__(matplotlib.rcParams, initial_rc_params)  # RcParams.__eq__ would load a backend


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_validity_indices_match_scikit_learn(iris_table, metric):
    result = xpmeans.cluster(iris_table, 3, scale=None, metric=metric)
    X = iris_table.drop(columns="plant")
    labels = result.labels
    distances = pdist(X)
    is_same_cluster = pdist(labels[:, None]) == 0
    expected = {
        "Silhouette": metrics.silhouette_score(X, labels, metric=metric),
        "Calinski-Harabasz": metrics.calinski_harabasz_score(X, labels),
        "Davies-Bouldin": metrics.davies_bouldin_score(X, labels),
        "Dunn": distances[~is_same_cluster].min() / distances[is_same_cluster].max(),
        "Inertia": result.inertia,
    }
    actual = validity.compute_validity_indices(result.explainer)
    assert {name: index.value for name, index in actual.items()} == pytest.approx(expected)


def test_large_input_is_sampled_with_notice():
    html = render_report(cluster_blobs(60_000, 4, 5).explainer)
    assert len(html) < 2e6
    for expected_text in "Estimated from a sample", "Not computed, because it is slow", "of 60,000 rows":
        assert expected_text in html
