"""The random state: a seed and a count of draws, held in a Variable so that jit advances it."""

from __future__ import annotations

import operator
import secrets
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import INT64, Array
from jitnet.eager.jit.commits import update
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError

# Keys step by a large odd number, so that the draws of neighbouring seeds never meet.
_STEP = 0x2545F4914F6CDD1D
KEY = Variable(np.array(secrets.randbits(63), INT64), requires_grad=False)


@builtin
def advance(key: jl.Value) -> jl.Value:
    """The key that follows `key`."""
    return key + _STEP


def advanced(key: Variable) -> Any:
    """Advances `key`, and returns its new value. No two threads get the same one."""
    return update(key, "value", lambda: advance(key))


def seed(n: int) -> None:
    """Makes all random numbers from here on a function of `n`."""
    if not hasattr(n, "__index__"):
        raise ArgumentError(f"a seed is an integer, not {n!r}")
    KEY.assign(np.array(operator.index(n) % 2**63, INT64))


def next_key() -> Any:
    """A fresh 0-d key for `jl.random`."""
    return advanced(KEY)


def get_state() -> Array:
    """The random state, for a checkpoint."""
    return KEY.numpy()


def set_state(state: Array) -> None:
    """Restore a state that `get_state` returned."""
    KEY.assign(state)
