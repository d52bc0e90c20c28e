"""The saved model format: one JSON object that contains no code. docs/tables.md specifies it."""

import json
import math
import operator
from pathlib import Path
from typing import Any

import numpy as np

from xpmeans._backends.metric import METRICS, NAN_EUCLIDEAN, Metric
from xpmeans._encoding.encoders import CategoricalEncoder, NumericEncoder, get_column_slices
from xpmeans._utils.array_api import Array
from xpmeans._utils.model_files import build_version_error, is_estimator_file
from xpmeans._version import __version__
from xpmeans.tables._model import ModelState
from xpmeans.tables._preprocessing.features import CategoricalFeature, Feature, NumericFeature
from xpmeans.tables._preprocessing.fields import MissingValueCodes
from xpmeans.tables._preprocessing.skew import LogTransform

FORMAT_NAME = "xpmeans model"
FORMAT_VERSION = 2
MAX_FILE_BYTES = 10**9


def serialize_model(model: ModelState) -> bytes:
    """Return the content of the model file. The JSON keys are part of the file format: do not rename them."""
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "written_by": __version__,
        "table": {"n_columns": model.n_columns, "had_names": model.has_header, "decimal": model.decimal_separator},
        "missing": {"words": model.missing_codes.tokens, "numbers": model.missing_codes.numbers},
        "metric": {"p": model.metric.p, "cosine": model.metric.is_cosine, "omits_missing": model.metric.omits_nan},
        "columns": [_serialize_feature(feature, model.centers[feature.name]) for feature in model.features],
        "vectors": model.scaled_centers.tolist(),
    }
    return f"{json.dumps(document, ensure_ascii=False, allow_nan=False)}\n".encode()


def read_model(path: Path) -> ModelState:
    """Read a model file. Raise `ValueError` if it is not one, is corrupt, or has another format version."""
    with path.open("rb") as file:
        prefix = file.read(256)
        if is_estimator_file(prefix):
            raise ValueError(
                f"{path.name} is a saved estimator, not a table model; load it with xpmeans.load in Python."
            )
        if FORMAT_NAME.encode() not in prefix:
            is_truncated = f'{{"format": "{FORMAT_NAME}'.encode().startswith(prefix)
            problem = "empty or truncated" if is_truncated else "not a model saved by xpmeans"
            raise ValueError(f"{path.name} is {problem}.")
        content = prefix + file.read(MAX_FILE_BYTES if path.stat().st_size > MAX_FILE_BYTES else -1)
    try:
        document = json.loads(content)
        version = operator.index(document["version"])
        if 1 <= version <= FORMAT_VERSION:
            return _deserialize_model(_upgrade_version_1(document) if version == 1 else document)
    except (ValueError, KeyError, TypeError, IndexError, RecursionError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path.name} is corrupt or truncated ({cause}); save the model again.") from error
    raise build_version_error(path, version, FORMAT_VERSION)


def _upgrade_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of version 2 to a parsed version 1 file, whose models transform no column and impute the mean."""
    return document | {
        "metric": document["metric"] | {"omits_missing": False},
        "columns": [entry | {"transform": None} for entry in document["columns"]],
    }


def _serialize_feature(feature: Feature, center_values: list[Any]) -> dict[str, Any]:
    """Return the entry of "columns" for one feature, with its value in each center."""
    entry: dict[str, Any] = {"name": feature.name, "position": feature.position}
    if isinstance(feature, NumericFeature):
        transform = feature.transform
        entry["unit"] = feature.unit
        entry["mean"] = feature.encoder.mean
        entry["transform"] = transform and {"origin": transform.origin, "width": transform.width}
        entry["offset"] = feature.encoder.offset
        entry["spread"] = feature.encoder.spread
    else:
        entry["categories"] = feature.categories
        entry["length"] = feature.encoder.vector_scale
        entry["shares"] = None if feature.encoder.vdm_vectors is None else feature.encoder.vdm_vectors.tolist()
    return entry | {"centers": center_values}


def _deserialize_model(document: dict[str, Any]) -> ModelState:
    """Build a model from a parsed file of the current version, and check that its entries are consistent."""
    entries = document["columns"]
    features = list(map(_deserialize_feature, entries))
    scaled_centers = _parse_finite_array(document["vectors"], ndim=2)
    centers = {feature.name: list(entry["centers"]) for feature, entry in zip(features, entries, strict=True)}
    n_columns = int(document["table"]["n_columns"])
    p = float(document["metric"]["p"])
    metric = METRICS["cosine"] if document["metric"]["cosine"] else Metric(p)
    omits_missing = document["metric"]["omits_missing"]
    if (
        scaled_centers.shape[1] != get_column_slices([feature.encoder for feature in features])[-1].stop
        or {len(values) for values in centers.values()} != {len(scaled_centers)}
        or not all(0 <= feature.position < n_columns for feature in features)
        or not 1 <= p < math.inf
        or (omits_missing and (metric != Metric(2.0) or any("categories" in entry for entry in entries)))
    ):
        raise ValueError("'vectors', 'columns', 'table' and 'metric' are inconsistent")
    missing = document["missing"]
    return ModelState(
        features=features,
        n_columns=n_columns,
        missing_codes=MissingValueCodes(tuple(map(str, missing["words"])), tuple(map(float, missing["numbers"]))),
        metric=NAN_EUCLIDEAN if omits_missing else metric,
        has_header=bool(document["table"]["had_names"]),
        decimal_separator=str(document["table"]["decimal"]),
        scaled_centers=scaled_centers,
        centers=centers,
    )


def _deserialize_feature(entry: dict[str, Any]) -> Feature:
    """Build a feature from one entry of "columns"."""
    name = str(entry["name"])
    position = int(entry["position"])
    if "categories" not in entry:
        mean, offset, spread = _parse_finite_array([entry["mean"], entry["offset"], entry["spread"]], ndim=1).tolist()
        if spread <= 0:
            raise ValueError(f"'spread' must be positive, not {spread}")
        transform = None if entry["transform"] is None else _deserialize_transform(entry["transform"])
        return NumericFeature(name, position, str(entry["unit"]), NumericEncoder(mean, offset, spread), transform)
    categories = [None if category is None else str(category) for category in entry["categories"]]
    category_vectors = None if entry["shares"] is None else _parse_finite_array(entry["shares"], ndim=2)
    if category_vectors is not None and len(category_vectors) != len(categories) + 1:
        raise ValueError("'shares' and 'categories' are inconsistent")
    vector_scale = float(_parse_finite_array(entry["length"], ndim=0))
    encoder = CategoricalEncoder(np.arange(len(categories)), vector_scale, category_vectors)
    return CategoricalFeature(name, position, categories, encoder)


def _deserialize_transform(entry: dict[str, Any]) -> LogTransform:
    """Build the "transform" of a numeric column."""
    origin, width = _parse_finite_array([entry["origin"], entry["width"]], ndim=1).tolist()
    if width <= 0:
        raise ValueError(f"'width' must be positive, not {width}")
    return LogTransform(origin, width)


def _parse_finite_array(values: Any, ndim: int) -> Array:
    """Convert JSON values to a float64 array. Raise `ValueError` unless it is finite and has `ndim` dimensions."""
    array = np.array(values, np.float64)
    if array.ndim != ndim or not np.isfinite(array).all():
        raise ValueError(f"expected a {ndim}-dimensional array of finite numbers")
    return array
