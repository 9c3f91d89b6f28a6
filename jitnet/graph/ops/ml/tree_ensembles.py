"""Converters for ai.onnx.ml's tree ensembles, whose attributes become a `Forest`.

The many attributes are validated against the standard's schema, not a signature. `nodes_hitrates`
is only a performance hint.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ModelError
from jitnet.graph.ops.host_op import refuse_strings
from jitnet.graph.ops.ml.classical import TRANSFORMS, as_rows, classified
from jitnet.graph.ops.registry import converts
from jitnet.graph.ops.string_tables import ML
from jitnet.kernels import tree_ensembles
from jitnet.kernels.movement import concatenate
from jitnet.kernels.tree_ensembles import EQUAL, GREATER, LESS, MEMBER, MISSING, Forest
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value

Attributes: TypeAlias = Mapping[str, Any]

_TESTS = {
    "BRANCH_LEQ": LESS | EQUAL,
    "BRANCH_LT": LESS,
    "BRANCH_GTE": GREATER | EQUAL,
    "BRANCH_GT": GREATER,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": LESS | GREATER | MISSING,
    "BRANCH_MEMBER": MEMBER,
    "LEAF": 0,
}
_AGGREGATES: dict[str, tuple[Callable[..., jl.Scalar], np.ufunc, float]] = {
    "AVERAGE": (jl.sum, np.add, 0),
    "SUM": (jl.sum, np.add, 0),
    "MIN": (jl.min, np.minimum, np.inf),
    "MAX": (jl.max, np.maximum, -np.inf),
}
"""For each aggregate: the reduction over trees, the ufunc within a leaf, and their identity.

This table and `_TESTS` are in the order of their numeric codes.
"""
_OLD_MODES = _TESTS.keys() - {"BRANCH_MEMBER"}


@converts("TreeEnsemble", 5, ML, aggregate_function=range(4), post_transform=range(5))
def tree_ensemble(
    x: Value, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **tables: Any
) -> Value:
    inner, targets = len(tables["nodes_featureids"]), tables["leaf_targetids"]
    ends = np.arange(len(targets)) + inner

    def with_leaves(column: Array) -> Array:
        return np.concatenate([column, np.zeros((len(ends), *column.shape[1:]), column.dtype)])

    def children(side: str) -> Array:
        named, is_leaf = (np.array(tables[f"nodes_{side}{end}"]) for end in ("nodeids", "leafs"))
        if np.any((named < 0) | (named >= np.where(is_leaf, len(ends), inner))):
            raise ModelError(f"nodes_{side}nodeids names a node or a leaf that is not there")
        return np.concatenate([named + inner * is_leaf, ends])

    tests = _tests(np.array(list(_TESTS.values()))[tables["nodes_modes"]], tables)
    members = _members(tests, tables.get("membership_values"))
    forest = Forest(
        roots=np.array(tables["tree_roots"]),
        features=with_leaves(np.array(tables["nodes_featureids"])),
        thresholds=with_leaves(tables["nodes_splits"]),
        tests=with_leaves(tests),
        children=np.stack([children("false"), children("true")], axis=1),
        members=None if members is None else with_leaves(members),
    )
    aggregate = list(_AGGREGATES)[aggregate_function]
    scores = _scores(x, forest, (ends, targets), tables["leaf_weights"], n_targets, aggregate)
    return jl.cast(list(TRANSFORMS.values())[post_transform](scores), x.dtype)


@converts(
    "TreeEnsembleRegressor",
    domain=ML,
    aggregate_function=_AGGREGATES,
    nodes_modes=_OLD_MODES,
    post_transform=TRANSFORMS,
)
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **tables: Any,
) -> Value:
    scores = _old_scores(x, tables, "target", tables["target_ids"], n_targets, aggregate_function)
    base = _numbers(tables, "base_values")
    scores = scores + jl.constant(base) if base.size else scores
    return jl.cast(TRANSFORMS[post_transform](scores), "float32")


@converts("TreeEnsembleClassifier", domain=ML, nodes_modes=_OLD_MODES, post_transform=TRANSFORMS)
def tree_ensemble_classifier(
    x: Value,
    *,
    class_ids: Sequence[int],
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> tuple[Value, Value]:
    refuse_strings(classlabels_strings)
    base, classes = _numbers(tables, "base_values"), len(classlabels_int64s)
    if classes != 2 or len(set(class_ids)) != 1:
        scores = _old_scores(x, tables, "class", class_ids, classes)
        scores = scores + jl.constant(base) if base.size else scores
        return classified(scores, classlabels_int64s, post_transform)
    # Two classes may share one score, the second's: a probability, or else a margin about zero.
    score = _old_scores(x, tables, "class", [0] * len(class_ids), 1)
    score = score + jl.constant(base[-1]) if base.size else score
    is_probability = post_transform == "NONE" and _numbers(tables, "class_weights").min() >= 0
    scores = concatenate([1 - score if is_probability else -score, score], axis=1)
    return classified(scores, classlabels_int64s, post_transform)


def _numbers(tables: Attributes, name: str) -> Array:
    """An attribute that is a list of floats, or else a tensor."""
    return np.asarray(tables.get(f"{name}_as_tensor", np.array(tables.get(name, ()), np.float32)))


def _tests(by_mode: Array, tables: Attributes) -> Array:
    tracks_true = np.array(tables.get("nodes_missing_value_tracks_true") or 0, bool)
    return np.where(tracks_true & (by_mode != 0), by_mode | MISSING, by_mode)


def _members(tests: Array, values: Array | None) -> Array | None:
    """Split the NaN-terminated member sets into one NaN-padded row for each node."""
    nodes = np.flatnonzero(tests & MEMBER)
    if not len(nodes):
        return None
    sets = [] if values is None else np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if len(sets := [part for part in sets if len(part)]) != len(nodes):
        raise ModelError(f"{len(nodes)} nodes test for membership, but there are {len(sets)} sets")
    members = np.full((len(tests), max(map(len, sets))), np.nan, sets[0].dtype)
    for node, part in zip(nodes, sets, strict=True):
        members[node, : len(part)] = part
    return members


def _old_scores(
    x: Value,
    tables: Attributes,
    prefix: str,
    targets: Sequence[int],
    width: int,
    aggregate: str = "SUM",
) -> Value:
    """The scores of the older ensemble ops, which identify a node by (tree id, node id)."""
    trees = tables["nodes_treeids"]
    rows = {name: row for row, name in enumerate(zip(trees, tables["nodes_nodeids"], strict=True))}
    tests = np.array([_TESTS[mode] for mode in tables["nodes_modes"]])

    def named(trees: Sequence[int], nodes: Array) -> Array:
        return np.array([rows[name] for name in zip(trees, nodes.tolist(), strict=True)])

    def child(side: str) -> Array:
        itself: list[int] = tables["nodes_nodeids"]
        return named(trees, np.where(tests != 0, np.array(tables[f"nodes_{side}nodeids"]), itself))

    children = np.stack([child("false"), child("true")], axis=1)
    forest = Forest(
        roots=np.setdiff1d(np.arange(len(tests)), children[tests != 0]),
        features=np.where(tests, tables["nodes_featureids"], 0),
        thresholds=_numbers(tables, "nodes_values"),
        tests=_tests(tests, tables),
        children=children,
    )
    ends = named(tables[f"{prefix}_treeids"], np.array(tables[f"{prefix}_nodeids"]))
    weights = _numbers(tables, f"{prefix}_weights")
    return _scores(x, forest, (ends, targets), weights, width, aggregate)


def _scores(
    x: Value,
    forest: Forest,
    indices: tuple[Array, Sequence[int]],
    weights: Array,
    width: int,
    aggregate: str,
) -> Value:
    """The `width` scores of each row. `indices` has the node and the target of each weight."""
    combine, merge, identity = _AGGREGATES[aggregate]
    rows, (nodes, targets) = widened(as_rows(x)), indices
    if not all(0 <= target < width for target in targets):
        raise ModelError(f"a leaf names a target outside the {width} that there are")
    table = np.full((len(forest.tests), width), identity, np.result_type(weights, rows.dtype))
    merge.at(table, (nodes, np.array(targets, np.int64)), weights)
    scores = tree_ensembles.votes(tree_ensembles.leaves(rows, forest), jl.constant(table), combine)
    if aggregate == "AVERAGE":
        return scores / len(forest.roots)
    return jl.where(scores == identity, 0, scores)
