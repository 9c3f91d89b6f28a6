"""An operand is copied to another layout only where its reader would gather it several times."""

import numpy as np
import pytest
from devices import normal

import jitnet as jn


def centred(x):
    return x - x.mean(-1, keepdims=True)


def transposed(x):
    return x.transpose(0, 2, 1)


ROWS, COLUMNS = (3, 130, 48), (3, 48, 130)
CASES = {
    "a strided operand": (lambda x: centred(transposed(x)), [COLUMNS], 1),
    "a strided result": (lambda x: transposed(centred(x)), [ROWS], 1),
    "one of two": (lambda x, y: x * centred(x * transposed(y)), [ROWS, COLUMNS], 1),
    "both": (lambda x, y: centred(transposed(x)) + centred(transposed(y)), [COLUMNS] * 2, 2),
    "the same order on both sides": (lambda x: transposed(centred(transposed(x))), [COLUMNS], 0),
    "a single pass": (lambda x, y: centred(x) + transposed(y), [ROWS, COLUMNS], 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_norm_transposes_what_each_of_its_passes_would_gather(name):
    function, shapes, copies = CASES[name]
    operands = [normal(*shape) + n for n, shape in enumerate(shapes)]
    reasons = [kernel.reason for kernel in jn.explain(jn.jit(function), *operands)]
    assert reasons.count("it packs an operand of the next kernel") == copies
    expected = function(*map(np.float64, operands))
    np.testing.assert_allclose(jn.jit(function)(*operands), expected, atol=1e-5)
