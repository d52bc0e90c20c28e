"""The format of saved estimators: an npz archive with one JSON document. docs/vector-indexes.md specifies it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from xpmeans._backends.metric import Metric
from xpmeans._encoding.json_values import UnsupportedValueError, ValueCodec
from xpmeans._estimators.callbacks import CallbackEstimator
from xpmeans._utils.array_api import Array, is_on_host, to_numpy
from xpmeans._utils.model_files import ESTIMATOR_DOCUMENT_KEY, build_version_error, read_npz
from xpmeans._utils.output_files import check_not_table_suffix, write_outputs_atomically
from xpmeans._validation.arrays import is_device_array
from xpmeans._validation.loading import has_external_data, is_dask_collection, load_array
from xpmeans._version import __version__

FORMAT_VERSION = 1
COMMON_PRIVATE_ATTRIBUTES = "_metric", "_n_features_out", "_sklearn_output_config"
DECODING_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


class SaveableEstimator(CallbackEstimator):
    """Implements `save`, which stores the parameters and every public fitted attribute except `labels_`.

    A subclass declares the private attributes that it also needs, and the named tuples and data classes in them. Their
    names and fields become part of the file format.
    """

    _saved_attributes: ClassVar[tuple[str, ...]] = ()
    _saved_record_types: ClassVar[tuple[type, ...]] = ()

    def save(self, path: Any) -> None:
        """Write the fitted model to `path` atomically, for `xpmeans.load`. The file contains only data, not a pickle.

        `labels_` is omitted, and arrays are stored as NumPy arrays. Raises `ValueError` for a parameter that is code,
        such as a callable `init`, and for a `path` with the extension of a table, such as .csv or .npy.

        Examples
        --------
        >>> import tempfile, xpmeans
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     xpmeans.KMeans(2, init=[[0], [9]]).fit([[0], [2], [10]]).save(f"{directory}/model.xpm")
        ...     xpmeans.load(f"{directory}/model.xpm").predict([[8]]).tolist()
        [1]
        """
        check_is_fitted(self, "cluster_centers_")
        check_not_table_suffix(path, "model")
        entries = _encode_estimator(self)
        write_outputs_atomically([(path, lambda file: np.savez(file, allow_pickle=False, **entries))])

    def __getstate__(self) -> dict[str, Any]:
        """Pickle accelerator arrays as NumPy arrays, so that the model loads on any machine.

        Stored or lazy centers are loaded, and lazy labels are omitted, because a Dask graph references all the rows.
        """
        state = {
            name: to_numpy(value) if is_device_array(value) and not is_on_host(value) else value
            for name, value in super().__getstate__().items()
            if not is_dask_collection(value)
        }
        for name in "init", "fixed_centers":
            if has_external_data(centers := getattr(self, name, None)):
                state[name] = load_array(centers)
        return state

    def _export_state(self) -> dict[str, Any]:
        """Return the attributes to save, by name."""
        return {name: value for name, value in vars(self).items() if self._is_saved_attribute(name)}

    def _import_state(self, state: dict[str, Any]) -> None:
        """Set the attributes that `_export_state` returned."""
        self.__dict__.update(state)

    @classmethod
    def _is_saved_attribute(cls, name: str) -> bool:
        if name.startswith("_"):
            return name in COMMON_PRIVATE_ATTRIBUTES or name in cls._saved_attributes
        return name.endswith("_") and name != "labels_"


def _encode_estimator(model: SaveableEstimator) -> dict[str, Array]:
    """Return the members of the archive for `model`, starting with the document."""
    class_name = type(model).__name__
    if not type(model).__module__.startswith("xpmeans."):
        raise ValueError(f"{class_name} cannot be saved, because xpmeans.load creates only xpmeans' own estimators.")
    arrays: dict[str, Array] = {}
    codec = ValueCodec((Metric, *model._saved_record_types), arrays)

    def encode_item(name: str, value: Any) -> Any:
        try:
            return codec.encode_value(value)
        except UnsupportedValueError as error:
            if name in parameters:
                default = type(model)().get_params()[name]
                subject, remedy = f"parameter {name}", f"call set_params({name}={default!r}) first"
            else:
                subject, remedy = "fitted data", "convert such values to strings, and fit again"
            message = f"{class_name} cannot be saved, because its {subject} holds a value of type {error}"
            raise ValueError(f"{message}, which is not plain data; {remedy}.") from None

    parameters = model.get_params(deep=False)
    document = {
        "version": FORMAT_VERSION,
        "written_by": __version__,
        "class": class_name,
        "parameters": {name: encode_item(name, value) for name, value in parameters.items()},
        "attributes": {name: encode_item(name, value) for name, value in model._export_state().items()},
    }
    return {ESTIMATOR_DOCUMENT_KEY: np.array(json.dumps(document).encode()), **arrays}


def read_estimator(path: Path, classes: Mapping[str, type[SaveableEstimator]]) -> SaveableEstimator:
    """Read a saved estimator of one of `classes`. Raise `ValueError` if it is corrupt, or from a newer xpmeans."""
    if not (arrays := read_npz(path)):
        raise ValueError(f"{path.name} is corrupt or truncated; save the model again.")
    try:
        document = json.loads(arrays[ESTIMATOR_DOCUMENT_KEY].item())
        if document["version"] != FORMAT_VERSION:
            error = build_version_error(path, document["version"], FORMAT_VERSION)
        elif unknown_names := _find_unknown_names(document, classes):
            error = ValueError(
                f"{path.name} was saved by xpmeans {document['written_by']} and uses {', '.join(unknown_names)}, "
                f"which xpmeans {__version__} does not have; upgrade."
            )
        else:
            return _decode_estimator(document, arrays, classes[document["class"]])
    except DECODING_ERRORS as cause:
        description = f"missing entry {cause}" if isinstance(cause, KeyError) else cause
        raise ValueError(f"{path.name} is corrupt ({description}); save the model again.") from cause
    raise error


def _find_unknown_names(document: dict[str, Any], classes: Mapping[str, type[SaveableEstimator]]) -> list[str]:
    """Return the class, or the parameters and attributes, that `document` has and this version does not."""
    if (estimator_class := classes.get(document["class"])) is None:
        return [document["class"]]
    unknown_parameters = document["parameters"].keys() - estimator_class().get_params().keys()
    unknown_attributes = [name for name in document["attributes"] if not estimator_class._is_saved_attribute(name)]
    return [*sorted(unknown_parameters), *unknown_attributes]


def _decode_estimator(
    document: dict[str, Any], arrays: dict[str, Array], estimator_class: type[SaveableEstimator]
) -> SaveableEstimator:
    """Build the estimator. A parameter that was added after the file was written gets its default."""
    codec = ValueCodec((Metric, *estimator_class._saved_record_types), arrays)
    parameters, state = (
        {name: codec.decode_value(value) for name, value in document[section].items()}
        for section in ("parameters", "attributes")
    )
    if len(state["cluster_centers_"].shape) < 2:
        raise ValueError("cluster_centers_ is not a matrix")
    model = estimator_class(**parameters)
    model._import_state(state)
    return model
