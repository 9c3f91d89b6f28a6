"""Hashes jitnet's own code, for the keys of cached kernels and plans.

Modules are read through their loaders and none is imported, so this works from a zip archive or
a bundle without sources, and a warm start never imports numba.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import marshal
import os
import pkgutil
import sys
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


@functools.cache
def package_digest() -> bytes:
    """Changes with any module of jitnet, or the version of llvmlite. It needs no numba."""
    digest, spec = hashlib.sha256(llvmlite.__version__.encode()), sys.modules["jitnet"].__spec__
    assert spec is not None and spec.origin is not None
    if spec.origin.endswith(".py") and os.path.isfile(spec.origin):
        contents = _sources(os.path.dirname(spec.origin))
    else:
        contents = ((module.name, _contents(module)) for module in _modules(spec))
    for name, content in contents:
        digest.update(os.fsencode(name) + b"\0" + content + b"\0")
    return digest.digest()


def _sources(folder: str) -> Iterator[tuple[str, bytes]]:
    """The Python files under `folder`. This is several times as quick as asking their loaders."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            with open(entry.path, "rb", buffering=0) as file:
                yield entry.name, file.readall()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from ((f"{entry.name}/{name}", text) for name, text in _sources(entry.path))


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
