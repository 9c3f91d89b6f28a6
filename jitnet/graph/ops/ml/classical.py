"""Converters for ai.onnx.ml's feature preprocessing, encoders and linear models.

String attributes are split off before tracing: see `graph/ops/string_tables.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ir.values import MapSequence, has_strings
from jitnet.graph.ops.host_op import HostOp, refuse_strings
from jitnet.graph.ops.registry import converts
from jitnet.graph.ops.string_tables import ML, encoder_table
from jitnet.kernels.activations import softmax
from jitnet.kernels.contractions import linear
from jitnet.kernels.indexing import one_hot, take
from jitnet.kernels.lookups import count_ngrams, find
from jitnet.kernels.movement import concatenate, pad, ravel, reshape
from jitnet.kernels.reductions import amax, argmax, sum
from jitnet.kernels.subgradients import root
from jitnet.lang import Value


def _softmax_of_nonzero(scores: Value) -> Value:
    return jl.where(scores == 0, 0, softmax(jl.where(scores == 0, -jl.inf, scores)))


def _probit(p: Value) -> Value:
    """Uses Winitzki's approximation of the inverse error function, as other runtimes do."""
    logarithm = jl.log(4 * p * (1 - p)) / 0.147
    middle = 2 / (jl.pi * 0.147) + logarithm * (0.147 / 2)
    return jl.copysign(jl.sqrt(2 * (jl.sqrt(middle * middle - logarithm) - middle)), p - 0.5)


TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": jl.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
"""The values of `post_transform`, in the order of their numeric codes."""

_NORMS: dict[str, Callable[[Value], Value]] = {
    "MAX": lambda x: amax(x, -1, keepdims=True),
    "L1": lambda x: sum(abs(x), -1, keepdims=True),
    "L2": lambda x: root(sum(x * x, -1, keepdims=True)),
}


def as_rows(x: Value) -> Value:
    """Features as a matrix: a vector is one row."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"expected one row of features or a matrix of them, not {x.shape}")
    return x if x.ndim == 2 else reshape(x, (1, *x.shape))


def classified(scores: Value, labels: Sequence[int], post_transform: str) -> tuple[Value, Value]:
    """The label of each row's best score, and the transformed scores."""
    if len(labels) != scores.shape[1]:
        raise ShapeError(f"there are {scores.shape[1]} classes, but {len(labels)} labels")
    label = take(jl.constant(labels, "int64"), argmax(scores, axis=1))
    return label, jl.cast(TRANSFORMS[post_transform](scores), "float32")


def _for_each_feature(numbers: Sequence[float], x: Value, dtype: str = "float32") -> Value:
    if len(numbers) != 1 and (len(numbers),) != x.shape[-1:]:
        raise ShapeError(f"there are {len(numbers)} settings for features of the shape {x.shape}")
    return jl.constant(numbers if len(numbers) > 1 else numbers[0], dtype)


@converts("Scaler", domain=ML)
def scaler(x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    return jl.cast((x - _for_each_feature(offset, x)) * _for_each_feature(scale, x), "float32")


@converts("Normalizer", domain=ML, norm=_NORMS)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    size = _NORMS[norm](x := jl.cast(x, "float32"))
    return jl.where(size == 0, x, x / size)


@converts("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return jl.cast(x > threshold, x.dtype)


@converts("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if jl.is_float(x.dtype) else replaced_value_int64
    imputed = _for_each_feature(imputed_value_floats or imputed_value_int64s, x, x.dtype.name)
    return jl.where(x == replaced if replaced == replaced else jl.isnan(x), imputed, x)


@converts("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return take(as_rows(x) if x.ndim < 2 else x, ravel(indices), axis=-1)


@converts("FeatureVectorizer", domain=ML)
def feature_vectorizer(*parts: Value, inputdimensions: Sequence[int]) -> Value:
    def fitted(part: Value, width: int) -> Value:
        rows = jl.cast(as_rows(part), "float32")
        return pad(rows, [(0, 0), (0, width - rows.shape[1])])

    return concatenate([fitted(*pair) for pair in zip(parts, inputdimensions, strict=True)], axis=1)


@converts("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    refuse_strings(cats_strings)
    found, count = find(jl.cast(x, "int64"), np.array(cats_int64s, np.int64)), len(cats_int64s)
    if not zeros and jl.known(amax(found) == count)[0]:
        raise ArgumentError("an element of the input is in none of the categories")
    return one_hot(found, count, dtype="float32")


@converts("CategoryMapper", domain=ML)
@converts("LabelEncoder", domain=ML)
def label_encoder(x: Value, **attributes: Any) -> Value:
    """The loader has checked the attributes, which differ for each type of key and value."""
    keys, values = encoder_table(attributes)
    refuse_strings(*filter(has_strings, (keys, values)))
    return take(jl.constant(values), find(x, keys))


@converts("TfIdfVectorizer", since=9, mode=("TF", "IDF", "TFIDF"))
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    refuse_strings(pool_strings)
    sections = zip(ngram_counts, [*ngram_counts[1:], len(pool_int64s)], strict=True)
    grams = [
        tuple(pool_int64s[start : start + length])
        for length, section in enumerate(sections, 1)
        for start in range(*section, length)
    ]
    pairs, width = zip(grams, ngram_indexes, strict=True), max(ngram_indexes) + 1
    wanted = {gram: n for gram, n in pairs if min_gram_length <= len(gram) <= max_gram_length}
    y = count_ngrams(as_rows(x) if x.ndim else reshape(x, (1, 1)), wanted, width, max_skip_count)
    y = jl.minimum(y, 1) if mode == "IDF" else y
    if weights and mode != "TF":
        of_column = dict(zip(ngram_indexes, weights, strict=True))
        y = y * jl.constant([of_column.get(column, 0.0) for column in range(width)])
    return reshape(y, (*x.shape[:-1], width))


def _linear_scores(x: Value, coefficients: Sequence[float], intercepts: Sequence[float]) -> Value:
    rows = jl.cast(as_rows(x), "float32")
    weight = reshape(jl.constant(coefficients), (-1, rows.shape[1]))
    return linear(rows, weight, jl.constant(intercepts) if intercepts else None)


@converts("LinearRegressor", domain=ML, post_transform=TRANSFORMS)
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    y = _linear_scores(x, coefficients, intercepts)
    if y.shape[1] != targets:
        raise ShapeError(
            f"{len(coefficients)} coefficients do not take {x.shape} to {targets} targets"
        )
    return TRANSFORMS[post_transform](y)


# `multi_class` only records how the coefficients were fitted.
@converts("LinearClassifier", domain=ML, post_transform=TRANSFORMS)
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    refuse_strings(classlabels_strings)
    scores = _linear_scores(x, coefficients, intercepts)
    if scores.shape[1] == 1 and len(classlabels_ints) == 2:
        scores = concatenate([-scores, scores], axis=1)
    return classified(scores, classlabels_ints, post_transform)


@converts("ZipMap", domain=ML)
@HostOp
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> MapSequence:
    labels = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ShapeError(f"expected rows of {len(labels)} scores, but got the shape {x.shape}")
    return MapSequence(labels, np.atleast_2d(x))
