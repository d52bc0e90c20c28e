"""Streaming a Parquet or npy file gives the same results as loading it."""

import errno
import io
import json
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet

import xpmeans
from xpmeans._cli import main
from xpmeans.tables._preprocessing import scan
from xpmeans.tables._readers.batches import ParquetBatchReader

N_ROWS = 4000
LOW_MEMORY = {"working_memory": "50kB"}  # forces streaming


@pytest.fixture(autouse=True)
def limit_sample_size(monkeypatch, tmp_path):
    monkeypatch.setattr(scan, "MAX_SAMPLE_ROWS", 400)
    monkeypatch.chdir(tmp_path)


def make_blobs(n_rows=N_ROWS, n_columns=3):
    """Return the true labels and the values of three well-separated clusters."""
    rng = np.random.default_rng(0)
    true_labels = rng.integers(3, size=n_rows)
    return true_labels, 30 + 20 * true_labels[:, None] + rng.normal(0, 3, (n_rows, n_columns))


def make_frame():
    """Return numeric columns with missing and infinite values, and one column of each other common role."""
    true_labels, values = make_blobs()
    values[::7, 0] = np.nan
    values[5::1000] = np.nan
    values[[1501, 3001], 1] = np.inf
    frame = pd.DataFrame(values + np.array([0, 1e9, 0]), columns=["a", "shifted", "c"])
    return frame.assign(
        shuffled=np.random.default_rng(1).permutation(N_ROWS),
        kind=pd.Categorical(np.array(["x", 'y,"y"', "z"])[true_labels]),
        town=np.where(frame.index % 11 == 0, None, np.array(["Oslo", "Rome", "Bern"])[true_labels]),
        name=[f"person {row}" for row in frame.index],
        constant=1.5,
        day=pd.Timestamp("2020-01-01"),
    )


def save_parquet(frame, **options):
    """Write `frame` to rows.parquet, and return that path."""
    parquet.write_table(pa.Table.from_pandas(frame), "rows.parquet", **options)
    return "rows.parquet"


def assert_streaming_matches(path, k=3, **options):
    """Cluster a file loaded and streamed, assert that the results match, and return both."""
    loaded = xpmeans.cluster(path, k, **options)
    streamed = xpmeans.cluster(path, k, **options, **LOW_MEMORY)
    assert "was streamed" in streamed.notes[0]
    assert streamed.notes[1:] == loaded.notes
    assert_array_equal(streamed.labels, loaded.labels)
    assert streamed.inertia == pytest.approx(loaded.inertia, rel=1e-6)
    pd.testing.assert_frame_equal(streamed.centers, loaded.centers, rtol=1e-12)
    profiles = (result.profile.sort_values(["cluster", "column"], ignore_index=True) for result in (streamed, loaded))
    pd.testing.assert_frame_equal(*profiles, rtol=1e-6, atol=1e-6)
    return loaded, streamed


@pytest.mark.parametrize(("row_group_size", "scale"), [(37, "standard"), (N_ROWS, "minmax"), (1000, None)])
def test_streamed_parquet_matches_loaded(row_group_size, scale):
    frame = make_frame()
    _, streamed = assert_streaming_matches(save_parquet(frame, row_group_size=row_group_size), scale=scale)
    assert streamed.columns == ["a", "shifted", "c"]
    assert_array_equal(np.flatnonzero(streamed.labels < 0), [5, 1005, 2005, 3005])
    expected_centers = frame[streamed.columns].replace(np.inf, np.nan).groupby(streamed.labels).mean()
    assert_allclose(streamed.centers, expected_centers.drop(-1), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "order"), [("<f8", "C"), (">f4", "F"), (">i2", "C"), ("u1", "F"), ("<f2", "C")])
def test_streamed_npy_matches_loaded_for_each_dtype_and_order(dtype, order):
    np.save("rows.npy", values := make_blobs(n_columns=4)[1].astype(dtype, order=order))
    assert_streaming_matches("rows.npy")[1].write("out.parquet")
    assert_array_equal(pd.read_parquet("out.parquet").iloc[:, :-1], values)


def test_streamed_npy_matches_loaded_for_1d_and_record_arrays():
    values = make_blobs(7000)[1]
    for array in values[:, 0], np.rec.fromarrays([*values.T, np.where(values[:, 0] > 40, "hi", "lo")], names="a,b,c,d"):
        np.save("rows.npy", array)
        assert_streaming_matches("rows.npy")


def test_shared_missing_value_code_is_detected_in_a_streamed_file():
    frame = pd.DataFrame(make_blobs()[1], columns=["a", "b", "c"])
    for offset, name in enumerate(frame):
        frame.loc[[offset, 3000 + offset], name] = -999
    _, streamed = assert_streaming_matches(save_parquet(frame))
    assert "Treated -999 as missing." in streamed.notes


def test_rare_value_outside_the_random_sample_affects_the_column_role():
    frame = make_frame().assign(spike=0.5, late=np.nan, word="usual", remark=None)
    frame.loc[3777, ["spike", "late", "word", "remark"]] = 2.5, 1.5, "other", "seen"
    frame.loc[3779, "late"] = 2.5
    frame.loc[5::1000, "spike"] = np.nan  # with no other value, these rows would be tied between all centers
    frame.loc[[2222, 3333], "c"] = -999
    _, streamed = assert_streaming_matches(save_parquet(frame))
    assert "spike" in streamed.columns
    assert {"late", "word", "remark"} <= set(streamed.profile["column"])
    assert any("-999 looks like a missing-value code" in note and "(2 rows)" in note for note in streamed.notes)
    assert_streaming_matches("rows.parquet", missing=[-999])


def test_text_numbers_use_the_same_decimal_separator_in_every_batch():
    frame = make_frame()[["a", "c"]].assign(price=[f"{price:.2f}".replace(".", ",") for price in make_blobs()[1][:, 1]])
    frame.loc[2000:3000, "price"] = "41,250"
    frame.loc[3500, "price"] = "oops"
    loaded, _ = assert_streaming_matches(save_parquet(frame))
    with pytest.warns(UserWarning, match="'oops' in row 3500"):
        assert_array_equal(loaded.predict("rows.parquet", **LOW_MEMORY), loaded.labels)


def test_parquet_output_preserves_uncommon_types():
    frame = make_frame()[["a", "c", "kind"]].assign(
        tags=[[1, 2]] * N_ROWS, flag=make_blobs()[0] == 1, raw=b"\xff", no=None
    )
    for variant in frame, frame.assign(month=pd.Period("2020-01")).rename(index=str):
        for result, name in zip(
            assert_streaming_matches(save_parquet(variant)), ["loaded.parquet", "streamed.parquet"], strict=True
        ):
            result.write(name)
        pd.testing.assert_frame_equal(pd.read_parquet("streamed.parquet"), pd.read_parquet("loaded.parquet"))


def test_robust_quantiles_are_unbiased_for_a_sorted_file():
    frame = pd.DataFrame({"x": np.linspace(0, 1, N_ROWS), "y": make_blobs()[1][:, 0]})
    result = xpmeans.cluster(save_parquet(frame), 3, scale="robust", **LOW_MEMORY)
    result.save("model.xpm")
    with open("model.xpm") as file:
        assert json.load(file)["columns"][0]["offset"] == pytest.approx(0.5, abs=0.06)
    assert "quartiles" in result.notes[0]


def test_streamed_manhattan_fit_matches_loaded():
    assert_streaming_matches(save_parquet(make_frame()), metric="manhattan")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_streamed_cli_output_matches_loaded(suffix, capsys):
    path = save_parquet(make_frame(), row_group_size=700)
    outputs = {}
    for mode, memory_args in {"loaded": [], "streamed": ["--working-memory", "50kB"]}.items():
        assert (
            main(["cluster", path, "-k", "3", "-o", f"{mode}.{suffix}", "--model", "m.xpm", "--json", *memory_args])
            == 0
        )
        assert json.loads(capsys.readouterr().out)["rows"] == N_ROWS
        assert main(["predict", "m.xpm", path, "-o", f"new-{mode}.{suffix}", *memory_args]) == 0
        outputs[mode] = capsys.readouterr().out
    assert outputs["streamed"] == outputs["loaded"]
    read_output = pd.read_parquet if suffix == "parquet" else lambda name: pd.read_csv(name, sep="\0", quoting=3)
    for name in "streamed", "new-streamed":
        pd.testing.assert_frame_equal(read_output(f"{name}.{suffix}"), read_output(f"loaded.{suffix}"))


def test_streamed_predict_to_stdout_supports_categorical_features(capfd):
    path = save_parquet(make_frame())
    xpmeans.cluster(make_frame().query("town != 'Bern'"), 2, columns=["a", "shifted", "town"]).save("m.xpm")
    captured_outputs = []
    for memory_args in [], ["--working-memory=50kB"]:
        assert main(["predict", "m.xpm", path, *memory_args]) == 0
        captured_outputs.append(capfd.readouterr())
    assert captured_outputs[0] == captured_outputs[1]
    assert "new to the model" in captured_outputs[1].err


def test_choose_k_and_report_support_streaming(capsys, tmp_path):
    path = save_parquet(make_frame())
    assert main(["choose-k", path, "--max-k", "4", "--json", "--working-memory", "50kB"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["best_k"], result["rows"]) == (3, N_ROWS)
    xpmeans.cluster(path, 3, **LOW_MEMORY).report("page.html")
    assert "was streamed in batches" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_streaming_rejects_categorical_features_and_xlsx_output(capsys):
    path = save_parquet(make_frame())
    with pytest.raises(ValueError, match="cannot have categorical features: 'town'"):
        xpmeans.cluster(path, 3, columns=["a", "town"], **LOW_MEMORY)
    assert main(["cluster", path, "-o", "out.xlsx", "--working-memory", "50kB"]) == 2
    assert "write .csv, .tsv or .parquet" in capsys.readouterr().err


def test_read_error_includes_the_file_name(tmp_path):
    result = xpmeans.cluster(save_parquet(make_frame(), row_group_size=500), 3, **LOW_MEMORY)
    content = (path := tmp_path / "rows.parquet").read_bytes()
    path.write_bytes(content[:50_000] + b"\xff" * 50_000 + content[100_000:])
    with pytest.raises(ValueError, match=r"rows\.parquet cannot be read as Parquet"):
        xpmeans.cluster(path, 3, **LOW_MEMORY)
    path.write_bytes(content[:-1])
    with pytest.raises(ValueError, match=r"rows\.parquet has changed"):
        result.write("out.csv")
    np.save(truncated_path := tmp_path / "truncated.npy", make_blobs()[1])
    truncated_path.write_bytes(truncated_path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"truncated\.npy cannot be read"):
        xpmeans.cluster(truncated_path, 3, **LOW_MEMORY)
    assert {entry.name for entry in tmp_path.iterdir()} == {"rows.parquet", "truncated.npy"}


def test_full_disk_error_gives_the_size_and_mentions_tmpdir(monkeypatch):
    class FullDiskFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDiskFile())
    with pytest.raises(OSError, match=r"temporary file of up to 0\.1 MB.*No space left.*TMPDIR"):
        xpmeans.cluster(save_parquet(make_frame()), 3, **LOW_MEMORY)


def test_peak_memory_is_below_half_the_data_size(monkeypatch):
    values = make_blobs(200_000, 40)[1]
    path = save_parquet(pd.DataFrame(values).add_prefix("x"), row_group_size=len(values), use_dictionary=False)
    xpmeans.cluster(values[:5000], 3)  # loads the kernels
    arrow_bytes = [pa.total_allocated_bytes()]
    original_load = ParquetBatchReader._load_batch

    def record_and_load(*args):
        arrow_bytes.append(pa.total_allocated_bytes())
        return original_load(*args)

    monkeypatch.setattr(ParquetBatchReader, "_load_batch", record_and_load)
    tracemalloc.start()
    try:
        xpmeans.cluster(path, 3, working_memory="24MB", n_threads=2).write("out.parquet")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes + max(arrow_bytes) - arrow_bytes[0] < values.nbytes / 2
