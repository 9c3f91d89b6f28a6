"""A static linker for one ELF object, which makes the flat `Image` that the loader maps.

Kernels are position-independent, so all that is left for the loader is absolute addresses. An
external symbol gets a stub that jumps through such an address, which also serves as its GOT entry.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jitnet.backends.cpu.runtime.loader import Image
from jitnet.errors import CompileError

_HEADER = struct.Struct("<18xH20xQ12xH")  # the machine, and the sections' offset and number
_SECTION, _SYMBOL = struct.Struct("<4xIQ8xQQIIQ8x"), struct.Struct("<IBxHQ8x")
_RELOCATION, _WORD = struct.Struct("<QIIq"), struct.Struct("<I")
_PROGBITS, _SYMTAB, _RELA, _NOBITS = 1, 2, 4, 8
_ALLOCATED, _GLOBAL = 2, 1

Patch = Callable[[int, int, int], int]
"""Maps a 32-bit word, its offset and that of its target to the relocated word."""


def _relative(word: int, place: int, target: int) -> int:
    return (target - place) & 0xFFFFFFFF


def _branch(word: int, place: int, target: int) -> int:
    return word | (target - place) >> 2 & 0x3FFFFFF


def _page(word: int, place: int, target: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _page_offset(log_size: int) -> Patch:
    return lambda word, place, target: word | (target & 0xFFF) >> log_size << 10


class _Machine(NamedTuple):
    """An architecture's relocations, by their numbers in its psABI."""

    stub: bytes
    """Eight bytes of code that jump to the address behind them."""
    absolute: int
    direct: dict[int, Patch]
    through_got: dict[int, Patch]


_X86_64 = _Machine(
    stub=bytes.fromhex("ff2502000000 cccc"),  # jmp *2(%rip)
    absolute=1,
    direct={2: _relative, 4: _relative},  # PC32, PLT32
    through_got=dict.fromkeys((9, 41, 42), _relative),  # GOTPCREL and its relaxable forms
)
_AARCH64 = _Machine(
    stub=bytes.fromhex("50000058 00021fd6"),  # ldr x16, #8; br x16
    absolute=257,
    direct={
        261: _relative,  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _page_offset(0),  # ADD_ABS_LO12_NC
        **{x: _page_offset(n) for n, x in enumerate((278, 284, 285, 286, 299))},  # LDST8 to LDST128
        **dict.fromkeys((282, 283), _branch),  # JUMP26, CALL26
    },
    through_got={311: _page, 312: _page_offset(3)},  # ADR_GOT_PAGE, LD64_GOT_LO12_NC
)
_MACHINES = {62: _X86_64, 183: _AARCH64}


class _Section(NamedTuple):
    kind: int
    flags: int
    start: int
    size: int
    link: int
    info: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    offset: int | None
    """In the image; None if the symbol is external."""
    is_global: bool


def link(elf: bytes) -> Image:
    """Lays out the sections of a relocatable object, and applies its relocations."""
    return _Linker(elf).image()


class _Linker:
    def __init__(self, elf: bytes) -> None:
        machine, start, count = _HEADER.unpack_from(elf)
        if machine not in _MACHINES:
            raise CompileError("kernels can be linked only for x86-64 and AArch64")
        self._elf, self._machine, self._memory = elf, _MACHINES[machine], bytearray()
        table = elf[start : start + count * _SECTION.size]
        self._sections = [*map(_Section._make, _SECTION.iter_unpack(table))]
        if any(x.kind == _NOBITS for x in self._sections):
            raise CompileError("a kernel cannot have global variables")
        self._starts = {
            number: self._append(self._content(x), x.alignment)
            for number, x in enumerate(self._sections)
            if x.flags & _ALLOCATED and x.kind == _PROGBITS
        }
        self._symbols = [*self._read_symbols()]
        self._stubs: dict[_Symbol, int] = {}
        self._addresses: list[tuple[int, str, int]] = []

    def image(self) -> Image:
        for section in self._sections:
            if section.kind == _RELA and section.info in self._starts:
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self._content(section)):
                    place = self._starts[section.info] + offset
                    self._relocate(place, kind, self._symbols[symbol], addend)
        exports = [
            (x.name, x.offset) for x in self._symbols if x.is_global and x.offset is not None
        ]
        return Image(bytes(self._memory), tuple(exports), tuple(self._addresses))

    def _content(self, section: _Section) -> bytes:
        return self._elf[section.start : section.start + section.size]

    def _append(self, content: bytes, alignment: int) -> int:
        self._memory += bytes(-len(self._memory) % max(alignment, 1)) + content
        return len(self._memory) - len(content)

    def _read_symbols(self) -> Iterator[_Symbol]:
        [table] = (x for x in self._sections if x.kind == _SYMTAB)
        names = self._content(self._sections[table.link])
        for name, info, section, value in _SYMBOL.iter_unpack(self._content(table)):
            offset = self._starts[section] + value if section in self._starts else None
            yield _Symbol(names[name : names.index(0, name)].decode(), offset, info >> 4 == _GLOBAL)

    def _relocate(self, place: int, kind: int, symbol: _Symbol, addend: int) -> None:
        if kind == self._machine.absolute:
            return self._add_address(place, symbol, addend)
        if patch := self._machine.direct.get(kind):
            target = self._stub(symbol) if symbol.offset is None else symbol.offset
        elif patch := self._machine.through_got.get(kind):
            target = self._stub(symbol) + len(self._machine.stub)
        else:
            raise CompileError(f"cannot link {symbol.name!r}, whose relocation has type {kind}")
        [word] = _WORD.unpack_from(self._memory, place)
        return _WORD.pack_into(self._memory, place, patch(word, place, target + addend))

    def _stub(self, symbol: _Symbol) -> int:
        if symbol not in self._stubs:
            self._stubs[symbol] = start = self._append(self._machine.stub + bytes(8), 16)
            self._add_address(start + len(self._machine.stub), symbol, 0)
        return self._stubs[symbol]

    def _add_address(self, place: int, symbol: _Symbol, addend: int) -> None:
        base = symbol.name if symbol.offset is None else ""
        self._addresses.append((place, base, (symbol.offset or 0) + addend))
