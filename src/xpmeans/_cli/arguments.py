"""The argument parser and its help texts. To keep `--help` fast, this module imports no third-party library."""

import argparse
import re
import textwrap
from pathlib import Path

from xpmeans._version import __version__

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

MAIN_EXAMPLES = """\
examples:
  xpmeans cluster players.csv                       choose k and describe the clusters
  xpmeans cluster players.csv --report report.html  also write an HTML report
  xpmeans cluster players.csv -k 3 -o labeled.csv --model players.xpm
  xpmeans predict players.xpm newcomers.csv         label new rows with the saved model

Run `xpmeans COMMAND --help` for a command's options."""
CLUSTER_DESCRIPTION = """\
Cluster the rows of a table file. Title rows, total rows and empty rows are skipped. By default, the features are the
numeric columns other than identifiers and constants. Gross outliers are excluded, strongly skewed columns are put on
a logarithmic scale, and all are standardized so that they have equal weight. Each automatic decision is reported in a
note on standard error: review the notes, and override any decision with the options below."""
CLUSTER_EXAMPLES = """\
examples:
  xpmeans cluster customers.xlsx --report report.html
  xpmeans cluster players.csv -k 3 --columns points,assists --scale minmax
  xpmeans cluster survey.csv -k 3-6 --weights households --outliers 0.01
  xpmeans cluster sensors.csv --missing=-200 --exclude hour -o labeled.csv"""
CHOOSE_K_DESCRIPTION = """\
Evaluate k from 1 to 15 on a table, preprocessed as in `xpmeans cluster`, and recommend a value. The recommendation is 1
if the data has no cluster structure. A good k has an elbow in the inertia, high silhouette and Calinski-Harabasz
scores, and a low Davies-Bouldin score."""
PREDICT_DESCRIPTION = """\
Label the rows of a table with a model saved by `xpmeans cluster --model`. Columns are matched by name, in any order,
and preprocessed as they were for fitting. Without -o, the labeled rows are written to standard output."""
COMPILE_DESCRIPTION = """\
Compile the CPU kernels ahead of time, for example while building a container image, so that the first fit does not wait
for the compiler. They are cached next to the package, or in NUMBA_CACHE_DIR if that is set, which may be read-only
when they are used. The cache is specific to the CPU model, and other models compile their own kernels."""
COMPILE_EXAMPLES = """\
workloads:
  small          KMeans on a few hundred values
  kmeans         KMeans with the Euclidean metric, on dense rows of any size
  many-clusters  the same with hundreds or thousands of clusters
  cosine         KMeans with the cosine metric
  sparse         CSR input
  variants       mini-batch, bisecting, mixed, Minkowski, size limits, NaN
  multi          MultiKMeans
  neighbors      find_nearest_centers and find_nearest_samples
  metrics        choose_k, validity indices and pairwise distances

examples:
  NUMBA_CACHE_DIR=/opt/kernels xpmeans compile
  xpmeans compile kmeans cosine --dtype float32"""
COMPILE_WORKLOADS = tuple(re.findall(r"^  ([a-z-]+)  ", COMPILE_EXAMPLES, re.MULTILINE))
FILE_HELP = "a CSV, TSV, xlsx, Parquet or npy file; or several Parquet or npy files, such as 'part*.parquet'"
OUTPUT_HELP = "write the input rows with an added `cluster` column, as .csv, .tsv, .xlsx or .parquet"
OVERWRITE_HELP = "replace an existing file even if it is not an earlier output of the same kind"
JSON_HELP = "print the result as one JSON object"


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for all subcommands."""
    parser = argparse.ArgumentParser(
        "xpmeans",
        description="Exact, fast k-means: from a table to labeled rows, centers and a report.",
        epilog=MAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"xpmeans {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    _add_cluster_command(subparsers)
    _add_choose_k_command(subparsers)
    _add_predict_command(subparsers)
    _add_device_commands(subparsers)
    return parser


def _add_command(
    subparsers: Subparsers, name: str, handler: str, summary: str, description: str = "", examples: str | None = None
) -> argparse.ArgumentParser:
    """Add a subcommand. `handler` is "module:function" within `xpmeans._cli`, and is imported only when it runs."""
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=textwrap.fill(description or summary, 79),
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(handler=handler)
    return parser


def _add_cluster_command(subparsers: Subparsers) -> None:
    summary = "cluster the rows of a table"
    parser = _add_command(
        subparsers, "cluster", "table_commands:run_cluster", summary, CLUSTER_DESCRIPTION, CLUSTER_EXAMPLES
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help=FILE_HELP)
    parser.add_argument(
        "-k",
        type=_parse_k,
        default="auto",
        metavar="N|A-B|auto",
        help="number of clusters, or a range to choose from, such as 3-6 (default: auto, which is 2-15)",
    )
    _add_criterion_option(parser)
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="PATH", help=OUTPUT_HELP)
    group.add_argument("--report", metavar="PATH", help="write an HTML report with tables and charts")
    group.add_argument("--model", metavar="PATH", help="save the model for `xpmeans predict`")
    group.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    group.add_argument("--json", action="store_true", help=JSON_HELP)
    _add_preprocessing_options(parser)
    _add_resource_options(parser)
    _add_read_options(parser)


def _add_choose_k_command(subparsers: Subparsers) -> None:
    summary = "compare numbers of clusters"
    parser = _add_command(subparsers, "choose-k", "table_commands:run_choose_k", summary, CHOOSE_K_DESCRIPTION)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help=FILE_HELP)
    range_group = parser.add_mutually_exclusive_group()
    range_group.add_argument(
        "-k", dest="ks", type=_parse_range, metavar="A-B", help="range of k to evaluate, such as 3-6"
    )
    range_group.add_argument(
        "--max-k",
        dest="ks",
        type=lambda text: range(1, _parse_positive_int(text) + 1),
        metavar="N",
        help="largest k to evaluate (default: 15, or half the row count)",
    )
    _add_criterion_option(parser)
    parser.add_argument("--plot", metavar="PATH", help="save the elbow and silhouette curves as .png, .svg or .pdf")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    parser.add_argument("--json", action="store_true", help=JSON_HELP)
    _add_preprocessing_options(parser)
    _add_resource_options(parser)
    _add_read_options(parser)


def _add_predict_command(subparsers: Subparsers) -> None:
    summary = "label new rows with a saved model"
    parser = _add_command(subparsers, "predict", "table_commands:run_predict", summary, PREDICT_DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="a saved model")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help=FILE_HELP)
    parser.add_argument("-o", "--output", metavar="PATH", help=OUTPUT_HELP)
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    _add_resource_options(parser)
    _add_read_options(parser)


def _add_device_commands(subparsers: Subparsers) -> None:
    summary = "show package versions, the CPU kernel target, and each GPU with the reason if it is not usable"
    _add_command(subparsers, "info", "device_commands:run_info", summary)

    summary = "compare GPU results with CPU results, then benchmark the GPU; exit status 1 on a mismatch"
    parser = _add_command(subparsers, "check-gpu", "device_commands:run_check_gpu", summary)
    parser.add_argument("--gpu", type=int, default=0, metavar="N", help="zero-based GPU index (default: 0)")
    parser.add_argument("--no-timing", action="store_true", help="skip the benchmarks")

    summary = "compile the CPU kernels ahead of time"
    parser = _add_command(
        subparsers, "compile", "device_commands:run_compile", summary, COMPILE_DESCRIPTION, COMPILE_EXAMPLES
    )
    parser.add_argument(
        "workloads", nargs="*", choices=COMPILE_WORKLOADS, metavar="WORKLOAD", help="what to compile (default: all)"
    )
    parser.add_argument("--dtype", choices=("float32", "float64"), help="the dtype of the input (default: both)")


def _add_criterion_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--criterion",
        type=lambda text: text.lower().replace("-", "_"),
        choices=("auto", "elbow", "silhouette", "calinski_harabasz", "davies_bouldin"),
        default="auto",
        metavar="C",
        help="the method that chooses k: elbow, silhouette, calinski_harabasz or davies_bouldin (default: all four)",
    )


def _add_preprocessing_options(parser: argparse.ArgumentParser) -> None:
    """Add `--seed`, and an option for each field of `PreprocessOptions`."""
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    group = parser.add_argument_group("preprocessing")
    for flag, help_text in {
        "--columns": "use these columns as features; they may be categorical",
        "--exclude": "do not use these columns as features",
        "--categorical": "treat these columns as categorical, even if they are numeric",
    }.items():
        group.add_argument(flag, action="append", metavar="A,B", help=help_text)
    group.add_argument(
        "--scale",
        type=str.lower,
        choices=("auto", "standard", "minmax", "robust", "none"),
        default="auto",
        metavar="S",
        help="auto (default: standard, after a logarithm of each strongly skewed column), standard, minmax (0 to 1), "
        "robust (median and quartiles), or none (for columns with the same unit)",
    )
    group.add_argument(
        "--outliers",
        type=_parse_outliers,
        default="auto",
        metavar="F|auto|none",
        help="rows that are labeled but not fitted: auto (default: gross outliers, with --scale auto only), none, or "
        "the most isolated fraction, such as 0.01 or 1%%",
    )
    group.add_argument("--weights", metavar="COLUMN", help="a column of non-negative row weights")
    group.add_argument(
        "--nan-policy",
        type=str.lower,
        choices=("omit", "impute"),
        default="omit",
        metavar="P",
        help="omit missing numbers from the distances (default), or impute their column's mean",
    )
    group.add_argument(
        "--missing",
        action="append",
        default=[],
        metavar="CODE",
        help="a missing-value code, such as -200; can be repeated. Blanks, NA and similar are always missing",
    )


def _add_resource_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:N or auto; falls back to the CPU without a GPU")
    parser.add_argument(
        "--working-memory",
        metavar="SIZE",
        help="memory limit, such as 256MB (default: 1GB); a Parquet or npy file with more data is streamed in batches",
    )


def _add_read_options(parser: argparse.ArgumentParser) -> None:
    """Add an option for each field of `ReadOptions`."""
    group = parser.add_argument_group("input format (detected by default)")
    group.add_argument("--header", type=_parse_header, metavar="ROW|none", help="one-based number of the header row")
    group.add_argument("--separator", metavar="C", help="field delimiter, such as ';' or tab")
    group.add_argument("--decimal", metavar="C", help="decimal separator, '.' or ',', for numbers such as 1,234")
    group.add_argument(
        "--encoding",
        metavar="NAME",
        help="text encoding, such as cp1250; Unicode and common Windows code pages are detected",
    )
    group.add_argument("--sheet", metavar="NAME", help="worksheet to read from a workbook")


def _parse_positive_int(text: str, alternative: str | None = None) -> int:
    """Parse an integer of at least 1. `alternative` is another accepted value, to mention in the error message."""
    if not text.isdecimal() or int(text) < 1:
        expected = f"a positive integer or {alternative}" if alternative else "a positive integer"
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
    return int(text)


def _parse_range(text: str) -> range:
    """Parse an inclusive range of positive integers, such as "3-6"."""
    match = re.fullmatch(r"(\d+) *[-\N{EN DASH}] *(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected an ascending range of positive integers, such as 3-6, not {text!r}")
    return range(int(match[1]), int(match[2]) + 1)


def _parse_k(text: str) -> int | range | str:
    """Parse `-k`: a positive integer, a range, or "auto"."""
    if text.lower() == "auto":
        return "auto"
    is_range = re.search(r"\d *[-\N{EN DASH}]", text)
    return _parse_range(text) if is_range else _parse_positive_int(text, "auto, or a range such as 3-6")


def _parse_outliers(text: str) -> float | str | None:
    """Parse `--outliers`: "auto", "none", or a fraction that may be written as a percentage."""
    if (keyword := text.lower()) in ("auto", "none"):
        return None if keyword == "none" else keyword
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected auto, none or a fraction such as 0.01, not {text!r}") from None


def _parse_header(text: str) -> int | bool:
    """Parse `--header`: a one-based row number, or False for "none"."""
    return False if text.lower() == "none" else _parse_positive_int(text, "none")
