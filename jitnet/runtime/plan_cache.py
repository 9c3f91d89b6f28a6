"""Saves plans in the disk cache, and loads them without the compiler.

A `.plan` file holds a plan's data and object code, and a `.weights` file its packed constants,
which are mapped. Both are named by their content, so neither can be stale. An `.index` file is
named by a key, and lists the plans that were made under it. Any problem is a miss.
"""

from __future__ import annotations

import hashlib
import marshal
import mmap
import os
import sys
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.backends import host
from jitnet.backends.cores import cores
from jitnet.backends.protocol import Backend, KernelSpec
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.options import OPTIONS, Options
from jitnet.runtime import disk_cache, fingerprints, kernel_cache
from jitnet.runtime.compiled_plan import CompiledPlan, PlanData, PlanParts
from jitnet.runtime.sizes import SizeProgram
from jitnet.runtime.stats import COUNTERS
from jitnet.utils.memory import ALIGNMENT, drop_pages
from jitnet.utils.parallel import thread_map

_MOST_RECORDS = 32  # under one key of an index
_MOST_WRITES = 12  # of one process under one key, so that endless retracing fills no disk
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_BYTE = np.dtype(np.uint8)


def is_enabled() -> bool:
    """Whether plans may be saved and loaded. They are not while the compiler is being examined."""
    is_examined = os.environ.get("JITNET_DEBUG") or Options(verify=OPTIONS.verify) != OPTIONS
    return not is_examined and disk_cache.most_bytes() > 0


def key_of(*parts: Any) -> str:
    """A name that changes with `parts`, with jitnet's code, and with what that runs on."""
    versions = sys.implementation.cache_tag, np.__version__
    return _digest(fingerprints.source() + repr((versions, plain(parts))).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def plain(value: Any) -> Any:
    """`value` as nested tuples of built-in atoms. `marshal` would turn others into bytes."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, tuple | list):
        return tuple([x if type(x) is int else plain(x) for x in value])
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, np.generic):
        return plain(value.item())
    raise TypeError(f"{value!r} is not plain data")


def encoded(value: Any) -> bytes:
    """The bytes of `plain(value)`. This version of the format depends on values alone."""
    return marshal.dumps(plain(value), 2)


def read(name: str, kind: str) -> Any:
    """What was `encoded` in an entry, or None."""
    content = disk_cache.read(name, kind)
    return None if content is None else marshal.loads(content)


class _Constant(NamedTuple):
    """Where a constant is saved."""

    digest: bytes
    file: str
    start: int
    length: int
    crc: int
    """It is checked at each load, which a CRC does three times as fast as the digest."""


class PlanStore:
    """Saves and loads the plans of one model. They share their equal constants."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._plans: dict[str, CompiledPlan] = {}
        self._saved: dict[bytes, _Constant] = {}
        self._files: dict[str, Array] = {}
        self._views: dict[_Constant, Array] = {}

    def load(self, name: str) -> CompiledPlan | None:
        """The plan `name`, if it and its constants are intact."""
        if name not in self._plans and (parts := self.parts(name)):
            self._plans.setdefault(name, CompiledPlan(parts, self._backend))
        return self._plans.get(name)

    def parts(self, name: str) -> PlanParts | None:
        """Reads the plan `name`, and maps its constants."""
        if (content := read(name, "plan")) is None:
            return None
        data, constants = PlanData._make(content[0]), [*map(_Constant._make, content[2])]
        kernels = tuple(map(KernelSpec._make, data.kernels))
        if len(views := self._intact(constants)) < len({*constants}):
            return None
        self._saved |= {constant.digest: constant for constant in constants}
        pairs = zip(kernels, content[1], strict=True)
        codes = [kernel_cache.shared(self._backend, kernel.digest, code) for kernel, code in pairs]
        COUNTERS.cache_hits += len(kernels) - data.library
        data = data._replace(sizes=SizeProgram._make(data.sizes), kernels=kernels)
        return PlanParts(data, codes, [views[constant] for constant in constants])

    def _intact(self, constants: Iterable[_Constant]) -> dict[_Constant, Array]:
        """The bytes of those of `constants` that pass their check."""
        wanted = dict.fromkeys(constants)
        new = sorted((x for x in wanted if x not in self._views), key=lambda x: -x.length)
        files = {name: self._mapped(name) for name in {x.file for x in new}}
        views = [files[x.file][x.start : x.start + x.length] for x in new]
        crcs = thread_map(zlib.crc32, [x.data for x in views], sum(x.length for x in new), cores())
        for constant, view, crc in zip(new, views, crcs, strict=True):
            if (len(view), crc) == (constant.length, constant.crc):
                self._views[constant] = view
            else:
                self._files.pop(constant.file, None)  # it may be written again
        return {x: self._views[x] for x in wanted if x in self._views}

    def _mapped(self, name: str) -> Array:
        if (whole := self._files.get(name)) is None:
            try:
                with disk_cache.opened(name, "weights") as file:
                    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (OSError, ValueError):
                return np.empty(0, _BYTE)
            whole = self._files[name] = np.frombuffer(pages, _BYTE)
        return whole

    def learn(self, names: Iterable[str]) -> None:
        """Notes where the plans `names` have their constants, so that none is saved twice."""
        for content in filter(None, (read(name, "plan") for name in names)):
            self._saved |= {fields[0]: _Constant._make(fields) for fields in content[2]}

    def save(self, parts: PlanParts) -> str | None:
        """Writes a plan, and returns its name; None if there is no room for it."""
        if (constants := self._save_constants(parts.constants)) is None:
            return None
        fingerprints.save()
        content = encoded((parts.data, [code.object_code for code in parts.codes], constants))
        return name if disk_cache.write(name := _digest(content), content, "plan") else None

    def _save_constants(self, arrays: Sequence[Array]) -> list[_Constant] | None:
        flat = {id(x): host.plain(x).reshape(-1).view(_BYTE) for x in arrays}
        size = sum(map(len, flat.values()))
        if 2 * size > disk_cache.most_bytes():
            return None
        checks = dict(zip(flat, thread_map(_checks, [*flat.values()], size, cores()), strict=True))
        known = [self._saved[digest] for digest, _ in checks.values() if digest in self._saved]
        views = self._intact(known)
        found = {constant.digest: constant for constant in views}
        new = {check: flat[key] for key, check in checks.items() if check[0] not in found}
        name, chunks, end = _digest(b"".join(digest for digest, _ in new)), list[Any](), 0
        for (digest, crc), content in new.items():
            found[digest] = _Constant(digest, name, end, len(content), crc)
            chunks += content.data, bytes(padding := ALIGNMENT - len(content) % ALIGNMENT)
            end += len(content) + padding
        if new and not disk_cache.write_chunks(name, "weights", chunks):
            return None
        self._saved |= found
        for array in (*flat.values(), *views.values()):
            drop_pages(array)
        return [found[checks[id(array)][0]] for array in arrays]


def _checks(content: Array) -> tuple[bytes, int]:
    return hashlib.sha256(content.data).digest(), zlib.crc32(content.data)


class Index:
    """Lists of records by key, oldest first. A race between writers can only lose a record."""

    def __init__(self, name: str, others: Sequence[str] = (), is_fresh: bool = False) -> None:
        """It also shows the records of the indexes `others`; or none at all, if it `is_fresh`."""
        self._name, self._writes, self._is_flushed = name, Counter[Hashable](), True
        self._added: dict[Hashable, tuple[Any, ...]] = {}
        self.records: dict[Hashable, tuple[Any, ...]] = {}
        for source in () if is_fresh else (*reversed(others), name):
            _merge(self.records, read(source, "index") or ())

    def get(self, *key: Any) -> tuple[Any, ...]:
        """The records under `key`."""
        return self.records.get(key, ())

    def add(self, key: tuple[Any, ...], record: Any) -> bool:
        """Appends `record` for the next `flush`, unless it is there. False if it is refused."""
        if (record := plain(record)) in self.records.get(key, ()):
            return True
        if self._writes[key] >= _MOST_WRITES:
            return False
        self._writes[key] += 1
        self._is_flushed = False
        for records in (self.records, self._added):
            _merge(records, [(key, (record,))])
        return True

    def flush(self) -> bool:
        """Merges the added records into the file, and returns whether they are all there."""
        if not self._is_flushed:
            latest = dict(read(self._name, "index") or ())
            _merge(latest, self._added.items())
            self._is_flushed = disk_cache.write(self._name, encoded([*latest.items()]), "index")
        return self._is_flushed


def _merge(records: dict[Hashable, tuple[Any, ...]], more: Iterable[tuple[Any, Any]]) -> None:
    for key, added in more:
        records[key] = (*(x for x in records.get(key, ()) if x not in added), *added)
        records[key] = records[key][-_MOST_RECORDS:]
