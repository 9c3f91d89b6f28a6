"""Loads object code into this process with llvmlite, so that a warm start never imports numba."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import llvmlite.binding as llvm

_NAMES = itertools.count()


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(code: bytes, *symbols: str) -> Any:
    """A library that maps each of `symbols` to its address. Dropping it frees the code."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_linker(), f"jitnet{next(_NAMES)}")
