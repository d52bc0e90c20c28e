"""What the readers of checkpoints, saved estimators and table models share."""

from pathlib import Path
from typing import Any

import numpy as np

ESTIMATOR_DOCUMENT_KEY = "xpmeans_estimator"  # the first member of a saved estimator's npz archive
ZIP_SIGNATURE = b"PK\x03\x04"
ZIP_NAME_OFFSET = 30  # of the first member's name
SIGNATURE_BYTES = ZIP_NAME_OFFSET + len(ESTIMATOR_DOCUMENT_KEY)


def is_estimator_file(prefix: bytes) -> bool:
    """Return whether `prefix` is the start of a saved estimator, which may be truncated."""
    member_name = prefix[ZIP_NAME_OFFSET:SIGNATURE_BYTES]
    return prefix.startswith(ZIP_SIGNATURE) and ESTIMATOR_DOCUMENT_KEY.encode().startswith(member_name)


def read_npz(path: Path) -> dict[str, Any]:
    """Return the arrays in the npz file at `path`, or an empty dict if it has another format or is corrupt."""
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            # Verify the CRCs first: NumPy trusts an array's shape, and may stop reading before the CRC is checked.
            return {} if archive.zip is None or archive.zip.testzip() is not None else dict(archive)
        except MemoryError:
            raise
        except Exception:  # zipfile and each decompressor have their own exception types
            return {}


def build_version_error(path: Path, version: int, supported_version: int) -> ValueError:
    """Return the error for a file whose format `version` is not `supported_version`."""
    message = f"{path.name} has format version {version}, but this xpmeans reads version {supported_version}"
    is_newer = version > supported_version
    return ValueError(f"{message}; it was saved by a newer xpmeans, so upgrade." if is_newer else f"{message}.")
