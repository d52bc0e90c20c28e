"""Stored files of each model version, and the options that reproduce the results of xpmeans 0.1.0."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpmeans

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
# The output of 0.1.0 with k=4, and its model. The table has a skewed column, an outlier and missing values.
LABELED_TABLE = DATA_DIRECTORY / "customers_labeled_by_0_1_0.csv"
VERSION_1_MODEL = DATA_DIRECTORY / "customers_version_1.xpm"
VERSION_2_MODEL = DATA_DIRECTORY / "customers_version_2.xpm"


def test_upgrade_options_reproduce_the_results_of_0_1_0():
    result = xpmeans.cluster(LABELED_TABLE, 4, scale="standard", nan_policy="impute")
    assert_array_equal(result.labels, pd.read_csv(LABELED_TABLE)["cluster"])
    assert_allclose(result.centers, xpmeans.load(VERSION_1_MODEL).centers)
    assert result.inertia == pytest.approx(17.483898488826153)


def test_version_1_model_imputes_the_mean_also_after_it_is_saved_again(tmp_path):
    model = xpmeans.load(VERSION_1_MODEL)
    model.save(tmp_path / "upgraded.xpm")
    table = pd.read_csv(LABELED_TABLE)
    for loaded_model in model, xpmeans.load(tmp_path / "upgraded.xpm"):
        assert_array_equal(loaded_model.predict(table), table["cluster"])


def test_version_2_model_predicts_as_the_format_specifies():
    document = json.loads(VERSION_2_MODEL.read_text("utf-8"))
    table = pd.read_csv(LABELED_TABLE)
    table.loc[0, "spend"] = -500  # below the transform's origin
    costs = np.zeros((len(table), len(document["vectors"])))
    for entry, center_values in zip(document["columns"], np.transpose(document["vectors"]), strict=True):
        values = table[entry["name"]].to_numpy()
        if transform := entry["transform"]:
            relative = (values - transform["origin"]) / transform["width"]
            values = np.sign(relative) * np.log1p(abs(relative))
        costs += np.nan_to_num((values[:, None] - entry["offset"]) / entry["spread"] - center_values) ** 2
    assert_array_equal(xpmeans.load(VERSION_2_MODEL).predict(table), costs.argmin(axis=1))


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('"width": 19.0', '"width": 0', "'width' must be positive"),
        ('"p": 2.0', '"p": 1.0', "are inconsistent"),
        ('"version": 2', '"version": "2"', "corrupt"),
    ],
)
def test_invalid_version_2_entry_raises_value_error(tmp_path, original, replacement, message):
    (tmp_path / "model.xpm").write_text(VERSION_2_MODEL.read_text("utf-8").replace(original, replacement))
    with pytest.raises(ValueError, match=message):
        xpmeans.load(tmp_path / "model.xpm")
