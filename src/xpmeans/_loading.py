"""`load`, which reads both saved estimators and table models."""

from pathlib import Path
from typing import Any

from xpmeans._utils.model_files import SIGNATURE_BYTES, ZIP_SIGNATURE, is_estimator_file


def load(path: Any) -> Any:
    """Load a model that `save` wrote. The file contains only data, so loading it runs no code.

    Parameters
    ----------
    path : str or path
        The file of an estimator or of a table model.

    Returns
    -------
    estimator or TableModel
        An estimator has its class, parameters and fitted attributes, except `labels_`. Its arrays are NumPy arrays.

    Raises
    ------
    ValueError
        If the file is not a saved model, is corrupt or truncated, or needs a newer xpmeans.

    Examples
    --------
    >>> import tempfile, xpmeans
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     xpmeans.KMeans.from_centers([[1, 0], [0, 1]], metric="cosine").save(f"{directory}/model.xpm")
    ...     xpmeans.load(f"{directory}/model.xpm")
    KMeans(metric='cosine', n_clusters=2)
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        prefix = file.read(SIGNATURE_BYTES)
    # The imports are deferred: estimators need scikit-learn, and table models need the extra "tables".
    if is_estimator_file(prefix):
        from xpmeans import _estimators
        from xpmeans._estimators.persistence import read_estimator

        exports = {name: getattr(_estimators, name) for name in _estimators.__all__}
        return read_estimator(path, {name: export for name, export in exports.items() if isinstance(export, type)})
    if b"{" not in prefix:  # a table model is a JSON object
        problem = "empty or truncated" if ZIP_SIGNATURE.startswith(prefix) else "not a model saved by xpmeans"
        raise ValueError(f"{path.name} is {problem}.")
    from xpmeans import tables

    return tables.load(path)
