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
import time
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import llvmlite

import jitnet.backends
from jitnet.compiler.ir import dtypes
from jitnet.errors import CompileError

_SETTLED_NS = 3 * 10**9  # beyond the coarsest file system's clock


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
    assert spec is not None
    if files := _source_files():
        contents = ((name, Path(entry).read_bytes()) for name, entry in files)
    else:
        contents = ((module.name, _contents(module)) for module in _modules(spec))
    for name, content in contents:
        digest.update(os.fsencode(name) + b"\0" + content + b"\0")
    return digest.digest()


def installation_stamp() -> bytes | None:
    """Changes whenever `package_digest` does, and takes a quarter of its time.

    It holds only for this copy of the files. It is None if there are none, or if one is so new that
    another write could leave its change time the same.
    """
    statuses = ((name, entry.stat()) for name, entry in _source_files())
    stamps = [(name, x.st_dev, x.st_ino, x.st_size, x.st_ctime_ns) for name, x in statuses]
    is_settled = stamps and max(x[-1] for x in stamps) < time.time_ns() - _SETTLED_NS
    return marshal.dumps((llvmlite.__version__, stamps), 2) if is_settled else None


def _source_files() -> list[tuple[str, os.DirEntry[str]]]:
    """jitnet's files, if it is installed as such. Reading them is quicker than asking loaders."""
    origin = getattr(sys.modules["jitnet"], "__file__", None) or ""
    is_plain = origin.endswith(".py") and os.path.isfile(origin)
    return [*_files_under(os.path.dirname(origin), "")] if is_plain else []


def _files_under(folder: str, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            yield prefix + entry.name, entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files_under(entry.path, f"{prefix}{entry.name}/")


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
