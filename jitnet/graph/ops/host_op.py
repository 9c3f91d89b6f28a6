"""Host ops: converters that run in Python, for nodes on strings, maps or encoded images."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sized
from typing import Any, NoReturn

from jitnet.errors import TraceError


class HostOp:
    """A converter whose `run` maps numpy arrays to numpy arrays. It cannot be traced."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run
        functools.update_wrapper(self, run)

    def __call__(self, *inputs: Any, **attributes: Any) -> NoReturn:
        refuse_trace()


def refuse_trace() -> NoReturn:
    """Raise for a host op that is reached while a whole model is traced as one function."""
    raise TraceError("it runs on the host, so it cannot be part of a jitted or trained function")


def refuse_strings(*tables: Sized) -> None:
    """`refuse_trace` if any of these string-valued attributes is not empty."""
    if any(map(len, tables)):
        refuse_trace()
