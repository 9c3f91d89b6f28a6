"""Runs one Python program twice, plainly and under `jit`, each time with state of its own."""

import textwrap

import numpy as np
from devices import counted

import jitnet as jn

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, itertools, json
import logging, math, operator, os, threading, types, weakref
import numpy as np
import jitnet as jn
import jitnet.lang as jl
from jitnet import nn

def tensor(*values):
    return jn.tensor(np.float32(values), device="reference")

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)
"""


class JittedAndPlain:
    """Two copies of a program that defines `f(x)`. One calls it through `jit`."""

    def __init__(self, source):
        self.source = textwrap.dedent(source)
        self.plain, self.jitted = ({"__name__": "program"} for _ in range(2))
        self.run(PRELUDE + self.source)
        self.fast = jn.jit(self.jitted["f"])

    def run(self, statement):
        for scope in self.plain, self.jitted:
            exec(statement, scope)

    def check(self, length=2):
        """Calls both, and gives the result and the number of traces that it took."""
        x = jn.tensor(np.arange(1, length + 1, dtype="float32"), device="reference")
        expected = np.asarray(self.plain["f"](x))
        with counted() as cost:
            actual = self.fast(x)
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, err_msg=self.source)
        return expected, cost.traces
