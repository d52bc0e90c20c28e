"""`cluster` on a file with two header rows, and on input that changes after the fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

import xpmeans


def test_names_below_a_row_of_codes_are_the_header(tmp_path):
    path = tmp_path / "spending.csv"
    rows = "".join(f"Town {chr(65 + row)},{row * 7 % 11}.5,{row * 5 % 13}.5,{row % 5}.5\n" for row in range(20))
    path.write_text(f"City,LB011,LB012,LB013\nMunicipality,Rice,Bread,Noodles\n{rows}")
    result = xpmeans.cluster(path, 2)
    assert result.columns == ["Rice", "Bread", "Noodles"]
    result.write(tmp_path / "labeled.csv")
    assert xpmeans.cluster(tmp_path / "labeled.csv", 2, exclude="LB012").columns == ["Rice", "Noodles"]
    by_code = xpmeans.cluster(path, 2, header=1)
    assert by_code.columns == ["LB011", "LB012", "LB013"]
    assert by_code.predict(path).tolist() == result.labels.tolist()


@pytest.mark.parametrize("container", ["frame", "array", "dict"])
def test_result_ignores_later_changes_to_the_input(container, tmp_path):
    frame = pd.DataFrame(make_blobs(300, centers=8 * np.eye(3), random_state=0)[0], columns=list("abc"))
    array = np.array(frame, order="F")
    table = {"frame": frame, "array": array, "dict": dict(zip("abc", array.T, strict=True))}[container]
    expected_values = array.copy()
    result = xpmeans.cluster(table, 3)
    frame.iloc[:200, 0] = 100.0
    array[:200, 0] = 100.0
    assert result.rules["precision"].min() > 0.95
    result.write(tmp_path / "labeled.parquet")
    assert (pd.read_parquet(tmp_path / "labeled.parquet").iloc[:, :3] == expected_values).all(axis=None)


@pytest.mark.parametrize("units", ["°C,bar,l/min", "[K],[mol],[lx]", "kg,cm,score"])
def test_units_below_a_row_of_codes_are_not_the_header(units, tmp_path):
    path = tmp_path / "sensors.csv"
    rows = "".join(f"{row * 7 % 11}.5,{row * 5 % 13}.5,{row % 5}.5\n" for row in range(20))
    path.write_text(f"TI101,PI102,FI103\n{units}\n{rows}", encoding="utf-8")
    assert xpmeans.cluster(path, 2).columns == ["TI101", "PI102", "FI103"]
