"""The sparse rows of docs/coverage.md give what tensor-js's operations do."""

import re
from pathlib import Path

import numpy as np
import pytest

import jitnet as jn

PAGE = (Path(__file__).parents[2] / "docs" / "coverage.md").read_text()
SECTION = PAGE[PAGE.index("### Sparse tensors") : PAGE.index("## TensorFlow.js")]
OPERATIONS = {
    name: call
    for theirs, ours in re.findall(r"^\| (?!theirs)(.+?) \| (.+) \|$", SECTION, re.MULTILINE)
    for name, call in zip(theirs.split(", "), re.findall(r"`([^`]+)`", ours), strict=True)
}

INDICES = np.array([[2, 1], [0, 2], [1, 1], [0, 0], [2, 2]])
VALUES, X = np.array([0.3, 1.6, 0.5, -0.7, 2.4]), np.arange(1.0, 10).reshape(3, 3)


def placed(values):
    dense = np.zeros((3, 3), values.dtype)
    dense[tuple(INDICES.T)] = values
    return dense


def by_row(reduce):
    return np.array([reduce(VALUES[INDICES[:, 0] == row]) for row in range(3)])


ANGLES = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
NUMPYS = ["exp", "log", "sqrt", "abs", "sign", "floor", "ceil", "round", *ANGLES]
ON_VALUES = {
    **{name: getattr(np, name) for name in NUMPYS},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ANGLES},
    **dict.fromkeys(["constructor", "fromDense", "getValues", "copy"], lambda v: v),
    "cast": lambda v: v.astype("int32"),
    "constantLike": lambda v: v * 0 + 7,
    "negate": np.negative,
    "clip": lambda v: v.clip(0.5, 2),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "hardSigmoid": lambda v: (0.2 * v + 0.5).clip(0, 1),
    "powerScalar": lambda v: 3 * v**2,
    "addMultiplyScalar": lambda v: 2 * v + 1,
    "add": lambda v: v + v**2,
    "subtract": lambda v: v - v**2,
    "multiply": lambda v: v**3,
    "divide": lambda v: 1 / v,
    "add dense": lambda v: v + X[tuple(INDICES.T)],
    "subtract dense": lambda v: v - X[tuple(INDICES.T)],
    "multiply dense": lambda v: v * X[tuple(INDICES.T)],
    "divide dense": lambda v: v / X[tuple(INDICES.T)],
}
OTHERS = {
    "sum": by_row(np.sum),
    "sumSquare": by_row(lambda v: np.sum(v**2)),
    "product": by_row(np.prod),
    "max": by_row(np.max),
    "min": by_row(np.min),
    "reduceMean": by_row(np.mean),
    "reduceMeanSquare": by_row(lambda v: np.mean(v**2)),
    "reduceLogSum": by_row(lambda v: np.log(v.sum())),
    "reduceLogSumExp": by_row(lambda v: np.log(np.exp(v).sum())),
    "reshape": placed(VALUES).reshape(1, 9),
    "repeat": np.tile(placed(VALUES), (2, 3)),
    "concat": np.hstack([placed(VALUES), placed(VALUES**2)]),
    "matMul": placed(VALUES) @ X,
}


def test_the_page_lists_every_operation():
    assert OPERATIONS.keys() == {*ON_VALUES, *OTHERS}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_theirs_does(name):
    indices, values, x, dense = (
        jn.tensor(array, device="reference") for array in (INDICES, VALUES, X, placed(VALUES))
    )
    a = jn.sparse.coo(indices, values, (3, 3))
    operands = {"indices": indices, "values": values, "x": x, "a": a, "b": a * a, "dense": dense}
    with np.errstate(invalid="ignore"):
        expected = OTHERS[name] if name in OTHERS else placed(ON_VALUES[name](VALUES))
    result = eval(OPERATIONS[name], {"jn": jn, "device": "reference", **operands})
    np.testing.assert_allclose(result.numpy(), expected, 1e-12, strict=True)
