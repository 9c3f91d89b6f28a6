"""Random tensors for property tests, and the comparison of an op with numpy."""

import functools
import inspect

import numpy as np
from devices import on_each_device
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.eager.ops.convert import operation
from jitnet.utils import pytree

FLOATS = ("float32", "float64", "float16")
NUMBERS = ("float32", "int64", "uint8", "float16", "int32", "float64", "int8")
ANY_TYPE = (*NUMBERS, "bool")

_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}
_as_operation = functools.cache(operation)


class Case:
    """One example. Each choice starts from its first option, so those are the awkward ones."""

    def __init__(self, draw, device):
        self.draw, self.device = draw, device
        self.random = np.random.default_rng(draw(st.integers(0, 999)))

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def shape(self, least_rank=0, empty=True):
        rank = self.pick(*(rank for rank in (2, 3, 1, 4, 0) if rank >= least_rank))
        sizes = (19, 3, 1, 2, 8, 5) if rank < 4 else (3, 1, 2, 5)
        return tuple(self.pick(*sizes, *[0] * empty) for _ in range(rank))

    def array(self, shape=None, dtypes=ANY_TYPE, special=False, **limits):
        """Small numbers; among floats also NaN and infinities if `special`."""
        shape = self.shape(**limits) if shape is None else shape
        dtype = np.dtype(self.pick(*dtypes))
        if dtype.kind in "biu":
            low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[dtype.kind]
            return np.asarray(self.random.integers(low, high, shape), dtype)
        values = np.asarray(self.random.standard_normal(shape) * 2)
        if special:
            rare = self.random.choice([np.nan, np.inf, -np.inf, 0.0], shape)
            values = np.where(self.random.random(shape) < 0.05, rare, values)
        return values.astype(dtype)

    def indices(self, shape, size):
        """Valid positions, some negative, in an axis of `size` elements."""
        return np.asarray(self.random.integers(-size, size, shape), self.pick("int64", "int32"))

    def axis(self, x):
        return self.integer(-x.ndim, x.ndim - 1)

    def axes(self, x):
        """None, one axis, or several in any order."""
        several = st.lists(st.integers(0, max(x.ndim - 1, 0)), unique=True, max_size=x.ndim)
        one = [st.integers(-x.ndim, x.ndim - 1)] if x.ndim else []
        return self.draw(st.one_of(*one, st.none(), several.map(tuple)))

    def permutation(self, count):
        return tuple(self.draw(st.permutations(range(count)[::-1])))

    def tensor(self, array):
        return jn.tensor(array, device=self.device)

    def run(self, kernel, *args, **keywords):
        """What a function of `jitnet.kernels` gives on this case's device, as arrays."""
        results = _as_operation(kernel)(*args, **keywords, device=self.device)
        return pytree.map_leaves(np.asarray, results)


def for_all(cpu=4, reference=25):
    """Runs a test of a `Case` many times on the interpreter, and a few times compiled."""

    def decorate(test):
        @on_each_device
        @functools.wraps(test)
        def run(device, **parameters):
            @settings(
                max_examples=reference if device == "reference" else cpu,
                derandomize=True,
                deadline=None,
                database=None,
                phases=list(Phase)
                if device == "reference"
                else [Phase.generate],  # shrinking compiles
                suppress_health_check=list(HealthCheck),
            )
            @given(st.data())
            def examples(data):
                test(Case(data.draw, device), **parameters)

            examples()

        case, *others = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([case.replace(name="device"), *others])
        return run

    return decorate


def exact(x):
    """`x` in the type in which numpy's answer counts as the truth."""
    return x.astype(np.float64) if x.dtype.kind not in "biu" else x


def float_type(x):
    return x.dtype if x.dtype.kind not in "biu" else np.dtype("float32")


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_close(actual, expected, dtype, scale=1.0):
    """`actual` has `dtype`, and is `expected` up to the rounding of terms of size `scale`."""
    actual, expected, dtype = np.asarray(actual), np.asarray(expected), np.dtype(dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    if dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        with np.errstate(over="ignore"):
            rounded = expected.astype(dtype).astype(np.float64)
        tolerance = _TOLERANCES[dtype.name]
        np.testing.assert_allclose(actual.astype(np.float64), rounded, tolerance, tolerance * scale)
