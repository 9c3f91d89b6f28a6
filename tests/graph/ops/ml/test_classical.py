"""The ai.onnx.ml nodes and TfIdfVectorizer, against onnxruntime."""

import itertools

import numpy as np
import pytest
from devices import on_each_device
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx import numpy_helper
from onnx_models import assert_same, check_model, foreign_model, node_model, normal, oracle

import jitnet as jn

X = np.round(normal(9, 4) * 2) / 2  # on a grid, so that it often ties with a threshold
HOLES = np.where(X == 0.5, np.float32("nan"), X)
WORDS = np.array(["b", "?", "a", "b"], object)
NUMBERS = np.int64([7, 0, -2, 7])
some = settings(max_examples=25, derandomize=True, deadline=None)


def ml_model(op_type, *inputs, version=3, **attributes):
    return foreign_model("ai.onnx.ml", version, op_type, *inputs, **attributes)


def run(model, feeds, device="reference"):
    return list(jn.load(model, device=device).run(feeds).values())


def check(model, feeds, device="reference"):
    for actual, expected in zip(run(model, feeds, device), oracle(model, feeds), strict=True):
        if isinstance(expected, list):
            assert actual == expected
        elif expected.dtype == object:
            assert (actual.dtype, actual.tolist()) == (object, expected.tolist())
        else:
            assert_same(actual, expected, 1e-4, 1e-5)


LINEAR = {"coefficients": normal(12).tolist(), "intercepts": [0.5, 0.0, -1.0]}
CATEGORIES = {"cats_strings": ["a", "b"], "cats_int64s": [-2, 7]}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Scaler", [X], {"offset": [1.0, 2.0, 3.0, 4.0], "scale": [2.0, 0.5, 1.0, -1.0]}),
        ("Scaler", [NUMBERS], {"offset": [1.0], "scale": [0.5]}),
        *(("Normalizer", [np.abs(X) * (X[:, :1] > 0)], {"norm": n}) for n in ("MAX", "L1", "L2")),
        ("Binarizer", [X], {"threshold": 0.5}),
        (
            "Imputer",
            [HOLES],
            {"imputed_value_floats": [1.0, 2.0, 3.0, 4.0], "replaced_value_float": np.nan},
        ),
        ("Imputer", [NUMBERS], {"imputed_value_int64s": [5], "replaced_value_int64": 7}),
        ("ArrayFeatureExtractor", [X, [[3], [0]]], {}),
        ("ArrayFeatureExtractor", [WORDS, [2, 0]], {}),
        ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 5]}),
        ("OneHotEncoder", [NUMBERS], {"cats_int64s": [7, -2]}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["b", "a"]}),
        ("CategoryMapper", [WORDS], CATEGORIES),
        ("CategoryMapper", [NUMBERS], CATEGORIES | {"default_string": "none"}),
        ("LabelEncoder", [NUMBERS], {"classes_strings": ["a", "b"], "version": 1}),
        ("LabelEncoder", [WORDS], {"keys_strings": ["a", "b"], "values_floats": [0.5, 2.0]}),
        (
            "LabelEncoder",
            [HOLES],
            {"keys_floats": [np.nan, 1.0], "values_strings": ["?", "one"], "version": 4},
        ),
        ("LinearRegressor", [X], LINEAR | {"targets": 3}),
        *(
            (
                "LinearClassifier",
                [X],
                LINEAR
                | {"classlabels_strings": ["c", "a", "b"], "post_transform": name, "outputs": 2},
            )
            for name in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
        ),
        ("ZipMap", [X], {"classlabels_strings": ["w", "x", "y", "z"]}),
        ("ZipMap", [X[0]], {"classlabels_int64s": [4, 3, 2, 1]}),
    ],
)
def test_nodes(op_type, inputs, attributes):
    check(*ml_model(op_type, *inputs, **attributes))


KEYS = st.sampled_from([np.nan, -np.inf, np.inf, 0.0, 0.5, *range(1, 9)])


@some
@given(
    arrays(np.float32, array_shapes(min_dims=0, min_side=0), elements=KEYS),
    st.lists(KEYS, min_size=1),
)
def test_an_encoder_finds_the_last_equal_key(x, keys):
    table = {str(np.float32(key)): position for position, key in enumerate(keys)}
    attributes = {"keys_floats": list(map(float, keys)), "values_int64s": range(len(keys))}
    [found] = run(*ml_model("LabelEncoder", x, version=4, **attributes))
    assert_same(found, np.int64([table.get(str(key), -1) for key in x.flat]).reshape(x.shape))


def old_trees(seed, prefix, targets, least=-1):
    """The attributes of three random trees, with every kind of test."""
    rng, nodes, weights = np.random.default_rng(seed), [], []

    def grow(tree, number, depth):
        mode = (
            "LEAF"
            if rng.random() < depth / 4
            else "BRANCH_" + rng.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
        )
        children = [0, 0] if mode == "LEAF" else [next(numbers), next(numbers)]
        nodes.append(
            (
                tree,
                number,
                mode,
                rng.integers(4),
                rng.integers(-2, 3) / 2,
                rng.integers(2),
                *children,
            )
        )
        if mode == "LEAF":
            weights.extend((tree, number, target, rng.uniform(least, 1) / 3) for target in targets)
        for child in filter(None, children):
            grow(tree, child, depth + 1)

    for tree in range(3):
        numbers = itertools.count(1)
        grow(tree, 0, 0)
    columns = (
        "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    )
    names = [f"nodes_{name}" for name in columns.split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*weights, strict=True)], strict=True))


@some
@given(st.integers(0, 999), st.sampled_from(["SUM", "AVERAGE", "MIN", "MAX"]))
def test_regression_trees(seed, aggregate):
    attributes = old_trees(seed, "target", [0, 2]) | {"base_values": [1.0, 0.0, 3.0]}
    check(
        *ml_model(
            "TreeEnsembleRegressor", HOLES, n_targets=3, aggregate_function=aggregate, **attributes
        )
    )


@pytest.mark.parametrize(
    ("targets", "least", "attributes"),
    [
        ([0, 1, 2], -1, {"classlabels_strings": ["c", "a", "b"], "post_transform": "SOFTMAX"}),
        ([0, 1, 2], 0, {"classlabels_int64s": [5, 3, 4], "post_transform": "PROBIT"}),
        ([0], 0, {"classlabels_int64s": [0, 1]}),
        (
            [0],
            -1,
            {
                "classlabels_strings": ["no", "yes"],
                "post_transform": "LOGISTIC",
                "base_values": [0.1],
            },
        ),
    ],
)
def test_classification_trees(targets, least, attributes):
    trees = old_trees(1, "class", targets, least)
    check(*ml_model("TreeEnsembleClassifier", HOLES, outputs=2, **trees, **attributes))


def test_trees_serve_any_number_of_rows():
    model, _ = ml_model(
        "TreeEnsembleRegressor", X, dynamic=True, n_targets=1, **old_trees(2, "target", [0])
    )
    check_model(model, *({"input0": HOLES[:rows]} for rows in (9, 5, 1)))
    assert run(model, {"input0": X[:0]})[0].shape == (0, 1)


def new_tree(**changes):
    tensors = {
        "nodes_modes": np.uint8([6, 0]),
        "nodes_splits": np.float32([0, 0.5]),
        "membership_values": np.float32([-0.5, 1, np.nan]),
        "leaf_weights": np.float32([1, 2, 3]),
    }
    attributes = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    attributes |= {"nodes_featureids": [0, 3], "leaf_targetids": [0, 1, 0], "tree_roots": [0]}
    attributes |= {"nodes_truenodeids": [0, 1], "nodes_trueleafs": [1, 1]}
    attributes |= {"nodes_falsenodeids": [1, 2], "nodes_falseleafs": [0, 1]}
    return ml_model("TreeEnsemble", X, version=5, n_targets=2, **attributes | changes)


@on_each_device
def test_a_tree_that_tests_membership(device):
    member, low = np.isin(X[:, 0], [-0.5, 1]), X[:, 3] <= 0.5
    expected = np.stack([np.where(member, 1, 3 * ~low), 2 * (low & ~member)], axis=1)
    assert_same(*run(*new_tree(), device), np.float32(expected))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (new_tree(nodes_falsenodeids=[0, 2]), "cycle"),
        (new_tree(nodes_falsenodeids=[1, 3]), "a leaf that is not there"),
        (new_tree(nodes_featureids=[0, 4]), r"rows of 5 features, but the shape is \(9, 4\)"),
        (new_tree(leaf_targetids=[0, -1, 0]), "target"),
        (new_tree(colour=1), "attribute 'colour'"),
        (
            ml_model("LabelEncoder", WORDS, keys_strings=["a"], values_int64s=[1, 2]),
            "1 keys, but 2",
        ),
        (ml_model("LabelEncoder", X, keys_strings=["a"], values_int64s=[1]), "keys .* are strings"),
        (ml_model("OneHotEncoder", NUMBERS, cats_int64s=[7], zeros=0), "none of the categories"),
        (ml_model("Scaler", X, offset=[1.0, 2.0], scale=[1.0]), "2 settings"),
    ],
)
def test_mistakes(model, message):
    with pytest.raises(jn.JitnetError, match=message):
        run(*model)


def vectorizer(x, pool, **settings):
    grams = {"ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 1, 3, 2], "max_gram_length": 3}
    weights = [1.0, 2.0, 3.0, 4.0, 5.0]
    name = "pool_strings" if x.dtype == object else "pool_int64s"
    return node_model("TfIdfVectorizer", x, weights=weights, **{name: pool}, **grams, **settings)


@some
@given(
    arrays(np.int64, array_shapes(max_dims=2, max_side=9), elements=st.integers(1, 4)),
    st.sampled_from(["TF", "IDF", "TFIDF"]),
    st.integers(1, 3),
    st.integers(0, 2),
)
def test_ngrams_are_counted(x, mode, shortest, skips):
    settings = {"mode": mode, "min_gram_length": shortest, "max_skip_count": skips}
    check(*vectorizer(x, [1, 3, 1, 2, 2, 2, 1, 2, 1], **settings))


def test_ngrams_of_words():
    x, settings = np.array([list("abab?a"), list("bbbcab")], object), {"max_skip_count": 1}
    check(*vectorizer(x, list("acabbbaba"), mode="TF", min_gram_length=1, **settings), device="cpu")


def test_a_default_of_another_type_is_blamed_on_its_node():
    default = numpy_helper.from_array(np.array(["none"], object))
    table = {"keys_strings": ["a"], "values_int64s": [1], "default_tensor": default}
    model, _ = ml_model("LabelEncoder", WORDS, version=4, **table)
    with pytest.raises(jn.ModelError, match=r"LabelEncoder node .* is malformed"):
        jn.load(model)
