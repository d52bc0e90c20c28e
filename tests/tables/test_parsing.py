"""Units, flags, codes and category names: the values that cells are parsed to, in a fit and in prediction."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import xpmeans
from xpmeans.tables._formatting import format_numbers
from xpmeans.tables._parsing.numbers import parse_numbers

N_ROWS = 40
RNG = np.random.default_rng(0)
GROUPS = np.arange(N_ROWS) % 2
AMOUNTS = RNG.integers(100, 140, N_ROWS) + 400 * GROUPS


@pytest.mark.parametrize(
    ("cells", "expected_values", "expected_unit"),
    [
        (["$500M", "$20M", "$8.7B", "($3K)", "$12"], [5e8, 2e7, 8.7e9, -3e3, 12], "$"),
        (["$500M", "$20M"], [500, 20], "$M"),
        (["950", "800", "1.2k"], [950, 800, 1200], ""),
        (["300 K", "280 K", "290"], [300, 280, 290], "K"),
        (["500m", "1.2bn"], [5e8, 1.2e9], ""),
        (["5 M€", "300 k€"], [5e6, 3e5], "€"),
        (["5 Mio. €", "1,2 Mrd. €"], [5e6, 1.2e9], "€"),
        (["MX$5", "MX$2M"], [5, 2e6], "MX$"),
        (["125 b", "7 b"], [125, 7], ""),
        (["3000万元", "1.5亿元"], [3e7, 1.5e8], "元"),
        (["2 million", "1 billion"], [2e6, 1e9], ""),
        (["500 g", "20g", "2 Kg"], [500, 20, 2000], "g"),
        (["500 m", "20 m", "2 km"], [500, 20, 2000], "m"),
        (["5 mins", "20 mins", "1 hour"], [5, 20, 60], "mins"),
        (["5 s", "7 s", "1 d"], [5, 7, 86_400], "s"),
        (["5 kg", "7 kg", "6"], [5, 7, 6], "kg"),
        (["125 b", "7 ep", "3 s", "4 d", "9", ":", ": c"], [125, 7, 3, 4, 9, np.nan, np.nan], ""),
        (["125 b", "7 p"], [125, 7], ""),
        (["5*", "7 (p)", "9"], [5, 7, 9], ""),
    ],
    ids=str,
)
def test_suffixes_are_converted_to_one_unit(cells, expected_values, expected_unit):
    numbers = parse_numbers(pa.chunked_array([cells]))
    np.testing.assert_allclose(numbers.values, expected_values)
    assert (numbers.unit, len(numbers.invalid_rows)) == (expected_unit, 0)


@pytest.mark.parametrize(("template", "cell"), [("${}", "€5"), ("{} g", "2 ml"), ("{}%", "0.5"), ("{} mM", "1 M")])
def test_unit_that_cannot_be_converted_raises_value_error(template, cell):
    cells = [template.format(amount) for amount in AMOUNTS]
    with pytest.raises(ValueError, match=f"'x' has '{cell}' in row 40.*exclude"):
        xpmeans.cluster({"x": [*cells, cell]}, 2)
    with pytest.raises(ValueError, match=f"'x' has '{cell}' in row 40"):
        xpmeans.cluster({"x": cells}, 2).predict({"x": [*cells, cell]})


@pytest.mark.parametrize(
    ("template", "new_cells"),
    [("${}M", ["$0.12B", "$0.5B"]), ("{} g", ["120 g", "0.5 kg"]), ("{}", ["0.1k", "0.5k"]), ("{}", ["99 s", "500 d"])],
)
def test_predict_converts_to_the_fitted_unit(template, new_cells):
    result = xpmeans.cluster({"x": [template.format(amount) for amount in AMOUNTS]}, 2)
    assert result.predict({"x": new_cells}).tolist() == result.labels[:2].tolist()
    assert result.predict({"x": new_cells[1:]}).tolist() == [result.labels[1]]


@pytest.mark.parametrize("cell", ["<5", "600+"])
def test_censored_values_raise_value_error_unless_listed_in_missing(cell):
    table = {"x": [*map(str, AMOUNTS), cell, cell]}
    with pytest.raises(ValueError, match=r"row 41, which are bounds.*--missing"):
        xpmeans.cluster(table, 2)
    assert xpmeans.cluster(table, 2, missing=cell).labels[-1] == -1


def test_streamed_batches_use_the_unit_of_the_whole_file(tmp_path):
    amounts = np.tile(AMOUNTS, 500)
    cells = [f"${amount}{'M' if index < 15_000 else 'B'}" for index, amount in enumerate(amounts)]
    pd.DataFrame({"x": cells}).to_parquet(path := tmp_path / "revenue.parquet", row_group_size=5000)
    expected = xpmeans.cluster(path, 3)
    result = xpmeans.cluster(path, 3, working_memory="100KB")
    assert "streamed" in result.notes[0]
    np.testing.assert_allclose(np.sort(result.centers["x"]), np.sort(expected.centers["x"]))
    np.testing.assert_array_equal(result.predict(path), result.labels)


DATES = pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(0, 10**8, N_ROWS), "s")


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        *[("x", DATES.strftime(code).astype(int), False) for code in ("%Y%m%d", "%Y%m", "%d%m%Y", "%Y%m%d%H%M")],
        *[(name, GROUPS * 104 + 101, False) for name in ("Store No.", "tariff_code", "Branch Number", "storeid")],
        *[(name, AMOUNTS, True) for name in ("No of rooms", "Roadside NO", "Reynolds number", "Total order number")],
        ("x", RNG.integers(19_500_000, 20_500_000, N_ROWS), True),
        ("x", RNG.integers(195_000, 205_000, N_ROWS), True),
        ("x", [f"{index % 3 + 1}{'bcd'[index % 2]}" for index in range(N_ROWS)], False),
    ],
)
def test_compact_dates_and_codes_are_distinguished_from_measurements(name, values, is_feature):
    assert (name in xpmeans.cluster(pd.DataFrame({"spend": AMOUNTS, name: values}), 2).columns) == is_feature


@pytest.mark.parametrize("names", [("ROADSIDE NO", "ROADSIDE NO2"), ("answered_no", "answered_yes"), ("pct_no", "x")])
def test_no_suffix_of_a_measurement_is_not_a_code(names):
    assert xpmeans.cluster(dict.fromkeys(names, AMOUNTS), 2).columns == list(names)


def test_meters_and_millimeters_are_not_millions():
    assert parse_numbers(pa.chunked_array([["5 m", "7 m", "20 mm", "0"]])).values.tolist() == [5, 7, 0.02, 0]


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        ([10, 20], ["10.0", "20.0"]),
        (["1.0", "2.50"], [1, 2.5]),
        (["007", "012"], [7, 12]),
        ([False, True], [0, 1]),
        ([0, 1], ["FALSE", "TRUE"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
    ],
    ids=str,
)
def test_predict_matches_categories_across_data_types(fitted, new):
    result = xpmeans.cluster({"code": fitted * 5}, 2, categorical="code")
    assert result.predict({"code": new}).tolist() == result.labels[:2].tolist()


def test_named_category_codes_are_profiled_unless_listed_in_columns():
    table = pd.DataFrame({"Region": GROUPS + 1, "spend": AMOUNTS})
    result = xpmeans.cluster(table, 2)
    assert (result.columns, set(result.profile["category"].dropna())) == (["spend"], {"1", "2"})
    assert sorted(xpmeans.cluster(table, 2, columns=["Region"]).centers["Region"]) == [1, 2]


def test_one_based_labels_in_a_headerless_file_are_excluded(tmp_path):
    np.savetxt(path := tmp_path / "rows.txt", np.column_stack([AMOUNTS, AMOUNTS / 7, GROUPS + 1]), "%g")
    assert xpmeans.cluster(path, 2).columns == ["column 1", "column 2"]


def test_predict_reads_booleans_as_numbers_in_a_numeric_feature():
    result = xpmeans.cluster({"x": GROUPS}, 2)
    assert result.predict({"x": [False, True]}).tolist() == result.labels[:2].tolist()


def test_missing_token_is_a_category_only_if_the_fitted_dtype_declares_it():
    regions = ["NA", "EMEA", "APAC"] * 4
    declared = pd.DataFrame({"region": pd.Categorical([*regions, None])})
    result = xpmeans.cluster(declared, 3)
    assert np.flatnonzero(result.labels < 0).tolist() == [12]
    assert result.predict({"region": regions}).tolist() == result.labels[:12].tolist()
    assert xpmeans.cluster(declared, 2, missing="NA").labels[0] == -1
    assert xpmeans.cluster({"region": regions}, 2).predict(declared)[0] == -1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.61, 0.4, 1073.0], ["0.61", "0.40", "1073"]),
        ([10.2, 10.4, 1073.0], ["10.2", "10.4", "1073"]),
        ([1e-17, 0.0, 5.0], ["0.00", "0.00", "5.00"]),
        ([2e-7, 5.0], ["2.0e-07", "5.00"]),
    ],
)
def test_small_values_keep_significant_digits_beside_large_ones(values, expected):
    assert format_numbers(values) == expected
