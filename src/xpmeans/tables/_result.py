"""The public result classes, `TableClustering` and `TableModel`, and `load`."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import pyarrow as pa

from xpmeans._utils.array_api import Array
from xpmeans._utils.output_files import WriteCallback, check_not_table_suffix, write_outputs_atomically
from xpmeans._validation.parameters import resolve_resources
from xpmeans.exceptions import warn
from xpmeans.tables import _report
from xpmeans.tables._explanations.exemplars import Exemplar
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._explanations.rules import Rule
from xpmeans.tables._model import ModelState
from xpmeans.tables._readers import ReadOptions, Table, find_input_paths, open_table
from xpmeans.tables._readers.batches import expose_index_levels
from xpmeans.tables._report import display
from xpmeans.tables._serialization import read_model, serialize_model
from xpmeans.tables._streaming import predict_source_labels
from xpmeans.tables._summary import ProfileEntry
from xpmeans.tables._writers import create_labeled_table_writer

if TYPE_CHECKING:
    from xpmeans.choosing import Choice

FrameConstructor = Callable[[dict[Any, Any]], Any]


class InputMetadata(NamedTuple):
    """The path, data frame library and column keys of the input, which the results reuse."""

    paths: tuple[Path, ...] = ()  # no output may overwrite these
    frame_constructor: FrameConstructor | None = None  # None for pandas
    column_keys: dict[str, Any] | None = None  # the input's original column labels, such as integers, by name

    @classmethod
    def from_input(cls, user_input: Any, table: Table, model: ModelState) -> InputMetadata:
        """Describe the object that was passed to `cluster`; `table` is the result of reading it."""
        if paths := find_input_paths(user_input):
            return cls(paths=tuple(path.resolve() for path in paths))
        header = table.header_values
        keys = {feature.name: header[feature.position] for feature in model.features} if header else {}
        unique_keys = keys if keys and len(set(keys.values())) == len(keys) else None
        return cls(frame_constructor=_get_frame_constructor(user_input), column_keys=unique_keys)

    def build_frame(self, columns: dict[Any, Any]) -> Any:
        """Build a data frame of the input's library, or of pandas."""
        import pandas  # slow to import, and the command line does not need it

        return (self.frame_constructor or pandas.DataFrame)(columns)


def _get_frame_constructor(user_input: Any) -> FrameConstructor | None:
    """Return the table constructor for Polars or Arrow input, and None for any other."""
    if "polars" in sys.modules:  # otherwise skip the slow import of narwhals
        from narwhals import dependencies

        if (
            dependencies.is_polars_dataframe(user_input)
            or dependencies.is_polars_lazyframe(user_input)
            or dependencies.is_polars_series(user_input)
        ):
            return dependencies.get_polars().DataFrame
    # narwhals has no check for record batches, their readers or arrays.
    if isinstance(user_input, pa.Table | pa.RecordBatch | pa.RecordBatchReader | pa.ChunkedArray | pa.Array):
        return pa.table
    return None


class TableModel:
    """The preprocessing and centers of a clustered table, for labeling new rows in the same way.

    Attributes
    ----------
    k : int
        The number of clusters.
    columns : list
        The columns that are used as features.
    centers : data frame of shape (k, len(columns))
        The centers in the original units. Row `i` is cluster `i`.
    """

    def __init__(self, model: ModelState, metadata: InputMetadata) -> None:
        self._model = model
        self._metadata = metadata
        self.k = len(model.scaled_centers)
        self.columns = [(metadata.column_keys or {}).get(name, name) for name in model.centers]

    @cached_property
    def centers(self) -> Any:
        return self._metadata.build_frame(dict(zip(self.columns, self._model.centers.values(), strict=True)))

    def predict(
        self,
        table: Any,
        *,
        device: str | None = None,
        working_memory: int | str | None = None,
        n_threads: int | None = None,
        **read_options: Any,
    ) -> Array:
        """Return an int32 label for each row of a file, data frame or array; -1 if all its features are missing.

        Columns are matched by name, in any order, or by position if there are no names. `read_options` are `header`,
        `separator`, `decimal`, `encoding` and `sheet`, as in `cluster`. A cell that cannot be parsed gives a warning.
        A Parquet or npy file larger than `working_memory` (1 GB by default) is read in batches.
        """
        resources = resolve_resources(device, working_memory, n_threads)
        options = ReadOptions(**read_options)
        source = expose_index_levels(open_table(table, options, resources), list(self._model.centers))
        labels, notes = predict_source_labels(self._model, source, options.decimal, resources)
        for note in notes:
            warn(note, UserWarning)
        return labels

    def save(self, path: Any) -> None:
        """Write the model to `path`, for `xpmeans.load`. The file contains none of the table's rows.

        A `path` with the extension of a table, such as .csv, raises `ValueError`.
        """
        check_not_table_suffix(path, "model")
        write_outputs_atomically([(path, self._write_model)], self._metadata.paths)

    def _write_model(self, file: BinaryIO) -> None:
        """Write the serialized model to an open file."""
        file.write(serialize_model(self._model))

    def __repr__(self) -> str:
        return display.format_model_text(self._model.centers)


class TableClustering(TableModel):
    """The result of `cluster`. Printing it shows the clusters and the notes.

    The explanations, from `cluster_names` to `silhouette`, are computed on first use, from the table as it is then.

    Attributes
    ----------
    k, columns, centers
        As in `TableModel`.
    labels : int32 ndarray of shape (n_rows,)
        The cluster of each row, in input order; -1 for a row in which every feature is missing.
    outliers : bool ndarray of shape (n_rows,)
        Whether each row was left out of the fit as an outlier. It still has the label of its nearest center.
    sizes : list of int
        The number of rows in each cluster.
    inertia : float
        The inertia on the scaled features.
    profile : data frame
        A row for each cluster and column, including columns that are not features, with each cluster's largest
        effects first: the cluster's `value`, the `overall` value, and the `effect`, which is their difference in
        standard deviations.
    cluster_names : list of str
        A short, unique description of each cluster by its main traits, such as "High income, low age".
    exemplars : data frame
        Each cluster's five rows nearest to its center: `cluster`, `row` (the position from 0), `name` (from the
        identifying column, if any) and `distance` (in the scaled features).
    rules : data frame
        For each cluster, a `rule` of up to three conditions in the original units, as an expression for
        `pandas.DataFrame.query`, with its `precision` and `recall` over all rows.
    stability : ndarray of shape (k,)
        Each cluster's mean Jaccard similarity to its best match over refits on resampled rows (Hennig, 2007). A
        cluster is stable from 0.75, and unstable below 0.6.
    silhouette : float
        How well the clusters are separated: well from 0.5, and moderately from 0.25. NaN for one cluster.
    notes : list of str
        The automatic decisions and data quality warnings.
    choice : Choice or None
        The result of `choose_k`, if k was selected automatically.

    Examples
    --------
    >>> import xpmeans
    >>> result = xpmeans.cluster({"shop": list("ABCDE"), "sales": [9, 10, 12, 31, 33]}, k=2)
    >>> result.cluster_names, result.rules["rule"].tolist(), result.exemplars["name"][0]
    (['Low sales', 'High sales'], ['sales <= 20', 'sales > 20'], 'B')
    """

    def __init__(self, model: ModelState, explainer: Explainer, metadata: InputMetadata) -> None:
        super().__init__(model, metadata)
        self.explainer = explainer
        self.summary = summary = explainer.table.summary
        self.labels = summary.labels
        self.outliers = explainer.table.dataset.outliers
        self.sizes = summary.sizes
        self.inertia = summary.inertia
        self.notes = summary.notes
        self.choice: Choice | None = summary.choice

    @cached_property
    def profile(self) -> Any:
        return self._build_record_frame(self.summary.profile_entries, ProfileEntry._fields)

    @cached_property
    def cluster_names(self) -> list[str]:
        return list(self.explainer.cluster_names)

    @cached_property
    def exemplars(self) -> Any:
        return self._build_record_frame(self.explainer.exemplars, Exemplar._fields)

    @cached_property
    def rules(self) -> Any:
        return self._build_record_frame(self.explainer.rules, Rule._fields)

    @cached_property
    def stability(self) -> Array:
        return self.explainer.stability.copy()

    @property
    def silhouette(self) -> float:
        return self.explainer.separation.silhouette

    def _build_record_frame(self, records: Sequence[Any], field_names: Sequence[str]) -> Any:
        """Build a data frame with a row for each of the named tuples `records`."""
        return self._metadata.build_frame({name: [getattr(record, name) for record in records] for name in field_names})

    def report(self, path: Any) -> None:
        """Write the report to `path`, as one self-contained HTML file."""
        self.write(report=path)

    def write(self, output: Any = None, *, report: Any = None, model: Any = None) -> None:
        """Write the labeled rows, the report and the model to the given paths. If one fails, none is written.

        `output` gets every input row and column unchanged, plus a column "cluster", as .csv, .tsv, .xlsx or .parquet.
        A streamed file is read again for it, and cannot be written as .xlsx. A `report` or `model` with the
        extension of a table raises `ValueError`.
        """
        outputs = list[tuple[Any, WriteCallback]]()
        if output is not None:
            source = self.explainer.table.dataset.source
            outputs.append((output, create_labeled_table_writer(source, self.labels, output)))
        if report is not None:
            check_not_table_suffix(report, "report")
            outputs.append((report, lambda file: file.write(_report.render_report(self.explainer).encode())))
        if model is not None:
            check_not_table_suffix(model, "model")
            outputs.append((model, self._write_model))
        write_outputs_atomically(outputs, self._metadata.paths)

    def __repr__(self) -> str:
        return f"{display.format_summary_text(self.explainer)}\n\n{display.format_notes(self.notes)}"

    def _repr_html_(self) -> str:
        return display.format_summary_html(self.explainer)


def load(path: Any) -> TableModel:
    """Load a model that `save` wrote. The file contains only data, so loading it runs no code.

    Parameters
    ----------
    path : str or path
        The model file.

    Returns
    -------
    TableModel
    """
    return TableModel(read_model(Path(path).expanduser()), InputMetadata())
