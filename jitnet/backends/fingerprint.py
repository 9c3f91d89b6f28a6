"""Hashes the code that turns a kernel's source into object code, for the kernel cache's keys.

Modules are read through their loaders and none is imported, so this works from a zip archive or
a bundle without sources, and a warm start never imports numba.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import marshal
import pkgutil
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import llvmlite

import jitnet.backends
from jitnet.compiler.ir import dtypes
from jitnet.errors import CompileError


@functools.cache
def generator_digest() -> bytes:
    """Changes with any module of the backends, the dtypes, or the version of numba or llvmlite."""
    numba = importlib.util.find_spec("numba")
    version = numba and PathFinder.find_spec("numba._version", numba.submodule_search_locations)
    if version is None:
        raise CompileError("numba is not installed, and kernels cannot be compiled without it")
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for spec in (version, dtypes.__spec__, *_modules(jitnet.backends.__spec__)):
        digest.update(spec.name.encode() + b"\0" + _contents(spec) + b"\0")
    return digest.digest()


def _modules(spec: ModuleSpec) -> Iterator[ModuleSpec]:
    """`spec` and, if it is a package, every module below it."""
    yield spec
    for finder, name, _ in pkgutil.iter_modules(spec.submodule_search_locations or ()):
        if inner := finder.find_spec(f"{spec.name}.{name}", None):
            yield from _modules(inner)


def _contents(spec: ModuleSpec) -> bytes:
    """The module's source or bytecode."""
    loader: Any = spec.loader
    try:
        return bytes(loader.get_data(spec.origin))
    except OSError:  # a frozen application keeps code objects, and no file for each
        return marshal.dumps(loader.get_code(spec.name))
