"""Column encoders, which embed a mixed table so that the mixed distance is the p-th power of the p-norm.

Each category maps to a vector. With the VDM, the vector is the category's distribution over the groups. With the
overlap metric, it is a one-hot vector, scaled so that the unweighted distance between two categories is 1.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from xpmeans._encoding.labels import EncodedLabels, compute_group_fractions
from xpmeans._utils.array_api import Array
from xpmeans._utils.parallel import split_range

if TYPE_CHECKING:  # imports narwhals, which is slow to import
    from xpmeans._encoding.columns import Column

MAX_DENSE_WIDTH = 256  # wider Euclidean embeddings with one-hot columns are sparse
MAX_DENSE_VALUES = 2**29
# The matrix is filled column by column, in blocks of rows that fit in the CPU cache.
FILL_BLOCK_VALUES = 2**17
MIN_FILL_BLOCK_ROWS = 1024


@dataclass
class NumericEncoder:
    """Imputes and scales a numeric column. The field names are keys of saved models."""

    mean: float  # replaces missing values
    offset: float = 0.0
    spread: float = 1.0
    width = 1  # number of matrix columns

    @classmethod
    def from_column(cls, column: Column, weights: Array | None) -> NumericEncoder:
        """Create an encoder that imputes the weighted mean of `column`, and does not scale."""
        values = column.to_float()
        present_weights = ~np.isnan(values) * (1.0 if weights is None else weights)
        return cls(float(np.nansum(values * (present_weights / (present_weights.sum() or 1)))))

    def read_column(self, column: Column) -> Array:
        """Return `column` as float64, with missing values replaced by `mean`."""
        values = column.to_float()
        is_nan = np.isnan(values)
        return np.where(is_nan, self.mean, values) if is_nan.any() else values

    def to_vectors(self, values: Array) -> Array:
        """Return the scaled `values`, of shape (n_rows, 1)."""
        return (values if (self.offset, self.spread) == (0, 1) else (values - self.offset) / self.spread)[:, None]


@dataclass
class CategoricalEncoder:
    """Maps the categories of a column to vectors. The code `len(categories)` denotes any category unseen in the fit."""

    categories: Array
    vector_scale: float  # factor applied to every vector
    vdm_vectors: Array | None  # (n_categories + 1, width) VDM vectors, the last for all rows; None for one-hot vectors

    @classmethod
    def from_vdm(
        cls,
        categories: Array,
        codes: Array,
        groups: EncodedLabels,
        weights: Array | None,
        column_weight: float,
        p: float,
    ) -> CategoricalEncoder:
        """Create an encoder for the value difference metric, from the rows' category `codes` and `groups`."""
        fractions = compute_group_fractions(codes, len(categories), groups, weights)
        if p == 2 and 1 < len(categories) <= fractions.shape[1]:
            # The vectors span fewer than n_groups dimensions. Projecting onto that subspace preserves their distances.
            basis = np.linalg.qr((fractions[1:-1] - fractions[0]).T).Q
            fractions = np.einsum("ag,gd->ad", fractions, basis)  # unlike BLAS, maps equal rows to equal results
        return cls(categories, column_weight ** (1 / p), fractions)

    @classmethod
    def from_overlap(cls, categories: Array, column_weight: float, p: float) -> CategoricalEncoder:
        """Create a one-hot encoder, for which the distance between two categories is `column_weight`."""
        return cls(categories, (column_weight / 2) ** (1 / p), None)

    @property
    def width(self) -> int:
        """The number of matrix columns."""
        return len(self.categories) + 1 if self.vdm_vectors is None else self.vdm_vectors.shape[1]

    def read_column(self, column: Column) -> Array:
        """Return the index in `categories` of each value of `column`, or `len(categories)` for an unseen value."""
        code_by_category = {category: code for code, category in enumerate(self.categories.tolist())}
        unseen_code = len(code_by_category)
        encoded = column.encode_categories()
        code_map = np.array([code_by_category.get(category, unseen_code) for category in encoded.classes.tolist()])
        return code_map.take(encoded.codes)

    def to_vectors(self, codes: Array) -> Array:
        """Return the vector of each category code, of shape (n_rows, width)."""
        if self.vdm_vectors is None:
            return (codes[:, None] == np.arange(self.width)) * self.vector_scale
        embedding = self.vdm_vectors.take(codes, axis=0)
        return embedding if self.vector_scale == 1 else embedding * self.vector_scale

    def decode_centers(self, centers: Array, counts: Array) -> Array:
        """Return the category of each center. If categories share a vector, the cluster's most frequent one is used.

        centers : (n_clusters, width) category vectors.
        counts : (n_clusters, n_categories) weight of each category in each cluster.
        """
        if self.vdm_vectors is None:
            return self.categories[centers[:, :-1].argmax(axis=1)]
        category_vectors = self.vdm_vectors[:-1]
        distances = np.stack([abs(category_vectors - center / self.vector_scale).max(axis=1) for center in centers])
        is_nearest = distances <= distances.min(axis=1, keepdims=True) + 1e-12
        return self.categories[np.where(is_nearest, counts, -1).argmax(axis=1)]


def get_column_slices(encoders: list[NumericEncoder | CategoricalEncoder]) -> list[slice]:
    """Return the slice of the matrix columns that each encoder fills."""
    stops = np.cumsum([encoder.width for encoder in encoders]).tolist()
    return [slice(stop - encoder.width, stop) for encoder, stop in zip(encoders, stops, strict=True)]


def embed_columns(encoders: list[NumericEncoder | CategoricalEncoder], columns: list[Array], p: float) -> Any:
    """Build the matrix from each encoder's `read_column` output. A wide one-hot matrix is sparse if p == 2."""
    column_slices = get_column_slices(encoders)
    n_rows = len(columns[0])
    width = column_slices[-1].stop
    if p == 2 and width > MAX_DENSE_WIDTH and any(map(_is_one_hot, encoders)):
        from scipy.sparse import hstack  # slow to import

        return hstack(list(map(_embed_sparse_column, encoders, columns, strict=True)), format="csr")
    if n_rows * width > max(MAX_DENSE_VALUES, 8 * n_rows * len(encoders)):
        raise ValueError(
            f"Encoding the categorical columns requires a {n_rows:,} x {width:,} matrix, which is too large; "
            "drop the columns with the most categories."
        )
    matrix = np.empty((n_rows, width))
    for rows in split_range(n_rows, max(MIN_FILL_BLOCK_ROWS, FILL_BLOCK_VALUES // width)):
        for encoder, values, column_slice in zip(encoders, columns, column_slices, strict=True):
            matrix[rows, column_slice] = encoder.to_vectors(values[rows])
    return matrix


def _is_one_hot(encoder: NumericEncoder | CategoricalEncoder) -> bool:
    return isinstance(encoder, CategoricalEncoder) and encoder.vdm_vectors is None


def _embed_sparse_column(encoder: NumericEncoder | CategoricalEncoder, values: Array) -> Any:
    """Return one column's vectors as a CSR array. One-hot vectors are built without a dense intermediate."""
    from scipy.sparse import csr_array  # slow to import

    if isinstance(encoder, NumericEncoder) or encoder.vdm_vectors is not None:
        return csr_array(encoder.to_vectors(values))
    n_rows = len(values)
    return csr_array((np.full(n_rows, encoder.vector_scale), values, np.arange(n_rows + 1)), (n_rows, encoder.width))
