"""The mark of a node that Python computes on the host: one on strings, maps or encoded images."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sized
from typing import Any, NoReturn

from jitnet.errors import TraceError


class HostOp:
    """A converter that takes and gives numpy arrays, through `run`. No trace can hold it."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run
        functools.update_wrapper(self, run)

    def __call__(self, *inputs: Any, **attributes: Any) -> NoReturn:
        refuse_trace()


def refuse_trace() -> NoReturn:
    """For a node that needs the host, when a whole model is traced as one."""
    raise TraceError("it runs on the host, so it cannot be part of a jitted or trained function")


def refuse_strings(*tables: Sized) -> None:
    """Likewise, for a node that has one of these tables of strings."""
    if any(map(len, tables)):
        refuse_trace()
