"""What the tests of the transforms share."""

import numpy as np
from devices import normal

import jitnet as jn
from jitnet.utils import pytree


def placed(data, dtype=None):
    return jn.tensor(data, dtype, "reference")


def drawn(*shape):
    return placed(normal(*shape, dtype="float64"))


def assert_close(actual, expected, tolerance=1e-9):
    """Two pytrees have one structure, and leaves of equal shapes and nearly equal elements."""
    (left, own), (right, other) = pytree.flatten(actual), pytree.flatten(expected)
    assert own == other
    for x, y in zip(left, right, strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(np.asarray(x), np.asarray(y), tolerance, tolerance)


def looped(f, *batches):
    """What `vmap` must give."""
    results = [pytree.flatten(f(*example)) for example in zip(*batches, strict=True)]
    columns = zip(*(leaves for leaves, _ in results), strict=True)
    return pytree.unflatten(results[0][1], map(jn.stack, columns))
