"""Exclusive use of Variables by a step that overwrites their memory.

A claim takes the storage out of each Variable that is to be overwritten, so that no new reference
to it can be made unnoticed. A thread that reads the Variable meanwhile waits for the step to end.
Steps on different Variables still run side by side.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitnet.backends.protocol import Storage
from jitnet.compiler.options import OPTIONS
from jitnet.eager.interop.exporting import is_aliased
from jitnet.runtime.devices import backend_of
from jitnet.utils import locks

_OPEN: set[Claim] = set()
_OWN_REFERENCES = 3  # the run's inputs, the Variable's `_hidden`, and the argument of the count


class Claim:
    """Make it under `locks.STATE`, after `settle`. Until `release`, other writers wait."""

    def __init__(self, variables: list[Any]) -> None:
        self.lock, self._variables = threading.RLock(), variables
        self.gradients: dict[int, Any] = {}
        """The gradients that it has taken, by the identity of their Variables."""
        self.lock.acquire()
        _OPEN.add(self)
        for variable in variables:
            variable._claim = self

    def take(self, variable: Any, inputs: list[Storage], position: int) -> None:
        """Makes the input at `position`, which was read from `variable`, safe to overwrite.

        It is copied if anything else can see it: a tensor, the tape, an array, another library.
        """
        if variable._data is inputs[position] and not variable._shared:
            variable._hidden = inputs[position], self
            del variable._data
            is_held = sys.getrefcount(inputs[position]) > _OWN_REFERENCES
            if not (is_held or is_aliased(inputs[position])):
                return
        inputs[position] = _copy(inputs[position], variable.device)

    def take_gradient(self, variable: Any) -> Storage | None:
        """The storage of a gradient that is to be replaced, if nothing else can see it."""
        if variable._grad is None or (variable._bytes or 0) < OPTIONS.min_donated_bytes:
            return None
        gradient = self.gradients[id(variable)] = variable._grad
        del variable._grad
        is_held = sys.getrefcount(gradient) > _OWN_REFERENCES or sys.getrefcount(gradient._data) > 2
        is_shared = gradient._shared or is_aliased(gradient._data)
        return None if is_held or is_shared else gradient._data

    def release(self) -> None:
        """Gives each Variable that was not assigned to its old storage and gradient back."""
        for variable in self._variables:
            if id(variable) in self.gradients:
                variable._grad = self.gradients.pop(id(variable))
            if variable._hidden is not None:
                variable._data, variable._hidden = variable._hidden[0], None
            variable._claim = None
        _OPEN.discard(self)
        self.lock.release()


def _copy(storage: Storage, device: str) -> Storage:
    if not isinstance(storage, np.ndarray):
        return storage.copy()
    copy = backend_of(device).empty(storage.shape, storage.dtype)  # aligned, unlike numpy's
    copy[...] = storage
    return copy


def settle(variables: Iterable[Any]) -> None:
    """Waits until no other thread has a claim on any of `variables`."""
    for variable in variables if _OPEN else ():
        if (claim := variable._claim) is not None:
            with claim.lock:
                pass


def wait_for_storage(variable: Any) -> Storage:
    """The storage of a Variable that has none at present, once the step that took it has ended."""
    while (hidden := variable._hidden) is None:
        try:
            return object.__getattribute__(variable, "_data")
        except AttributeError:  # the next step has taken it already
            continue
    with hidden[1].lock:
        return hidden[0]


def wait_for_gradient(variable: Any) -> Any:
    """The same for a Variable whose gradient a step has taken."""
    while True:
        claim = variable._claim
        with claim.lock if claim else contextlib.nullcontext():
            with contextlib.suppress(AttributeError):
                return object.__getattribute__(variable, "_grad")
            if claim and id(variable) in claim.gradients:  # a signal handler within the step
                return claim.gradients[id(variable)]


def _before_fork() -> None:
    """A child must not start with half of a step's writes."""
    locks.STATE.acquire()
    for claim in list(_OPEN):
        with claim.lock:
            pass


os.register_at_fork(
    before=_before_fork, after_in_parent=locks.STATE.release, after_in_child=locks.STATE.release
)
