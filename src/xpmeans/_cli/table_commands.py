"""Handlers of the `cluster`, `choose-k` and `predict` subcommands."""

import io
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from xpmeans._cli.overwrite import PLOT_CREATOR, OutputKind, check_replaceable
from xpmeans._utils.array_api import Array
from xpmeans._utils.formatting import format_list
from xpmeans._utils.output_files import check_not_table_suffix, check_output_paths, write_outputs_atomically
from xpmeans._utils.parallel import ThreadExecutor
from xpmeans._validation.parameters import resolve_resources
from xpmeans.tables import _pipeline, _writers
from xpmeans.tables._explanations.explainer import Explainer
from xpmeans.tables._formatting import escape_unprintable, format_count, format_numbers
from xpmeans.tables._preprocessing.options import PreprocessOptions
from xpmeans.tables._readers import (
    ReadOptions,
    Table,
    TableSource,
    find_input_paths,
    open_batch_reader_if_large,
    open_table,
)
from xpmeans.tables._readers.batches import expose_index_levels
from xpmeans.tables._report.display import convert_summary_to_dict, format_notes, format_summary_text, format_text_table
from xpmeans.tables._serialization import read_model
from xpmeans.tables._streaming import predict_source_labels

if TYPE_CHECKING:
    from xpmeans.choosing import Choice

# The `savefig` arguments that mark an image as a plot that the command may replace.
SAVE_OPTIONS_BY_SUFFIX: dict[str, dict[str, Any]] = {
    **{suffix: {"metadata": {"Creator": PLOT_CREATOR}} for suffix in (".png", ".svg", ".pdf")},
    **{suffix: {"pil_kwargs": {"comment": PLOT_CREATOR}} for suffix in (".jpg", ".jpeg")},
}


def run_cluster(args: Namespace) -> None:
    """Cluster `args.files`, write the requested files, and print the notes and the summary."""
    output_paths = _validate_outputs(
        args, {"labeled table": args.output, "report": args.report, "model": args.model}, find_input_paths(args.files)
    )
    table_options = _build_options(PreprocessOptions, args)._asdict() | _build_options(ReadOptions, args)._asdict()
    with _show_status(f"Clustering {args.files[0]}"):
        result = _pipeline.cluster(
            args.files, args.k, criterion=args.criterion, **_get_fit_options(args), **table_options
        )
    result.explainer.call_tree_function = args.call_in_worker
    with _show_status("Describing the clusters"), ThreadExecutor(1) as pool:
        dataset = result.explainer.table.dataset
        get_text = partial(_format_result, result.explainer, as_json=args.json)
        # Writing rows uses one core and releases the GIL, so it can overlap with the explanations. But a report needs
        # them, a streamed file has one reader, and a mixed refit changes the process's warning filters.
        if args.output and not args.report and isinstance(dataset.source, Table) and not any(dataset.categorical_mask):
            get_text = partial(pool.submit(get_text).result)
        result.write(args.output, report=args.report, model=args.model)
        text = get_text()
    _print_notes(result.notes)
    print(text)
    if output_paths:
        print(f"Wrote {format_list(output_paths)}.", file=sys.stderr)


def _format_result(explainer: Explainer, *, as_json: bool) -> str:
    return _format_json(convert_summary_to_dict(explainer)) if as_json else format_summary_text(explainer)


def run_choose_k(args: Namespace) -> None:
    """Evaluate a range of k on `args.files`, print the scores, and save the curves if requested."""
    _validate_outputs(args, {"plot": args.plot}, find_input_paths(args.files))
    read_options = _build_options(ReadOptions, args)
    preprocess_options = _build_options(PreprocessOptions, args)
    with _show_status(f"Comparing clusterings of {args.files[0]}"):
        choice, preprocessed = _pipeline.choose_k_for_table(
            args.files, args.ks, args.criterion, read_options, preprocess_options, **_get_fit_options(args)
        )
    if args.plot is not None:
        _save_curves(choice, args.plot, find_input_paths(args.files))
    _print_notes(preprocessed.notes)
    scores = {
        name: [score if math.isfinite(score) else None for score in values.tolist()]
        for name, values in choice.scores.items()
    }
    if args.json:
        result = {
            "best_k": choice.best_k,
            "best_split_k": choice.best_split_k,
            "ks": choice.ks,
            "picks": choice.picks,
            "structured": choice.structured,
            "scores": scores,
            "rows": preprocessed.source.n_rows,
            "columns": [feature.name for feature in preprocessed.features],
            "notes": preprocessed.notes,
        }
        print(_format_json(result))
    else:
        print(choice, "", *_format_score_table(choice, scores), sep="\n")


def run_predict(args: Namespace) -> None:
    """Label the rows of `args.files` with a saved model, and write them to `args.output` or standard output."""
    input_paths = [args.model, *find_input_paths(args.files)]
    _validate_outputs(args, {"labeled table": args.output}, input_paths)
    model = read_model(Path(args.model))
    resources = resolve_resources(args.device, args.working_memory, None)
    with _show_status(f"Labeling {args.files[0]}"):
        table = open_table(args.files, _build_options(ReadOptions, args), resources)
        table = expose_index_levels(table, list(model.centers))
        labels, notes = predict_source_labels(model, table, args.decimal, resources)
        if args.output is not None:
            write_table = _writers.create_labeled_table_writer(table, labels, args.output)
            write_outputs_atomically([(args.output, write_table)], input_paths)
    first_batch = table.get_first_batch()
    _print_notes(list(dict.fromkeys([*first_batch.notes, *notes, *_writers.build_label_name_notes(first_batch)])))
    if args.output is None:
        _print_labeled_rows(table, labels, first_batch.separator or ",")
        return
    counts = np.bincount(labels + 1).tolist()  # unassigned rows have label -1
    rows = [(str(cluster), f"{count:,}") for cluster, count in enumerate(counts, -1) if count]
    print(*format_text_table([("Cluster", "Rows"), *rows]), sep="\n")
    print(f"Wrote {format_count(len(labels), 'labeled row')} to {args.output}.", file=sys.stderr)


def _print_labeled_rows(table: TableSource, labels: Array, separator: str) -> None:
    """Write `table` and its `labels` to standard output, which may be a text stream without a binary buffer."""
    if hasattr(sys.stdout, "buffer"):
        _writers.write_delimited(table, labels, separator, sys.stdout.buffer)
    else:
        _writers.write_delimited(table, labels, separator, buffer := io.BytesIO())
        sys.stdout.write(buffer.getvalue().decode())


def _validate_outputs(args: Namespace, outputs: dict[OutputKind, str | None], input_paths: list[Path]) -> list[str]:
    """Check every output path that is not None, before the input is read. Return those paths."""
    paths_by_kind = {kind: path for kind, path in outputs.items() if path is not None}
    check_output_paths(paths_by_kind.values(), input_paths)
    for kind, path in paths_by_kind.items():
        if kind == "labeled table":
            _validate_output_format(args)
        elif kind != "plot":
            check_not_table_suffix(path, kind)
        elif Path(path).suffix.lower() not in SAVE_OPTIONS_BY_SUFFIX:
            raise ValueError(f"The plot cannot be drawn to {path}; --plot must end in .png, .svg or .pdf.")
    if not args.overwrite:
        for kind, path in paths_by_kind.items():
            check_replaceable(path, kind, _build_options(ReadOptions, args))
    return list(paths_by_kind.values())


def _validate_output_format(args: Namespace) -> None:
    """Reject xlsx output for a streamed input file before the slow pass over its rows starts."""
    if _writers.get_output_format(args.output) == "sheet":
        resources = resolve_resources(args.device, args.working_memory, None)
        if batches := open_batch_reader_if_large(args.files, resources):
            _writers.check_output_format(batches, args.output)


def _get_fit_options(args: Namespace) -> dict[str, Any]:
    """Return the seed, device and memory limit as keyword arguments for the pipeline."""
    return {"random_state": args.seed, "device": args.device, "working_memory": args.working_memory}


def _build_options(options_type: Any, args: Namespace) -> Any:
    """Build the named tuple `options_type` from the command-line arguments that have its field names."""
    return options_type(*(getattr(args, name) for name in options_type._fields))


def _save_curves(choice: Choice, output_path: str, input_paths: list[Path]) -> None:
    """Save the elbow and silhouette curves in the image format that the suffix of `output_path` names."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((10, 4), dpi=120, layout="constrained")
    choice.plot(figure.subplots(ncols=2))
    suffix = Path(output_path).suffix.lower()
    save_figure = partial(figure.savefig, format=suffix[1:], **SAVE_OPTIONS_BY_SUFFIX[suffix])
    write_outputs_atomically([(output_path, save_figure)], input_paths)


def _format_score_table(choice: Choice, scores: dict[str, list[float | None]]) -> Iterator[str]:
    """Return the lines of a table with a row for each k. The best k is marked with "<", and None is left blank."""
    from xpmeans.choosing._choice import format_score_name  # imports scikit-learn

    columns = [["k", *(f"{k} <" if k == choice.best_k else str(k) for k in choice.ks)]]
    for name, values in scores.items():
        texts = format_numbers([value or 0.0 for value in values])
        cells = ["" if value is None else text for value, text in zip(values, texts, strict=True)]
        columns.append([format_score_name(name), *cells])
    return format_text_table(list(zip(*columns, strict=True)))


def _print_notes(notes: Sequence[str]) -> None:
    if notes:
        print(format_notes(notes), end="\n\n", file=sys.stderr)


def _format_json(result: dict[str, Any]) -> str:
    """Serialize `result` as JSON that standard output can encode. A score that is not finite becomes null."""
    result = {name: _replace_non_finite(value) for name, value in result.items()}
    encoding = getattr(sys.stdout, "encoding", None) or ""  # a `StringIO` has none
    return json.dumps(result, ensure_ascii=encoding.lower() != "utf-8", allow_nan=False)


def _replace_non_finite(value: Any) -> Any:
    """Return a float, or a list of them, with None for infinity and NaN. Return any other value unchanged."""
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def _show_status(message: str) -> Iterator[None]:
    """Show a temporary status line if standard error is a terminal. Progress bars and later output overwrite it."""
    if is_terminal := sys.stderr.isatty():
        print(f"{escape_unprintable(message)[:70]}...", end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if is_terminal:
            print(" " * 79, end="\r", file=sys.stderr, flush=True)
