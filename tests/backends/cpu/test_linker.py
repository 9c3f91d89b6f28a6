"""The linker and the loader, on modules that need each kind of relocation."""

import ctypes
import gc
import math
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import jitnet as jn
from jitnet.backends.cpu.llvm import linker
from jitnet.backends.cpu.runtime.loader import Library
from jitnet.backends.cpu.targets import host
from jitnet.backends.llvm import numba_frontend

LOADS = {"i8": 11, "i16": 22, "i32": 33, "i64": 44}
MODULE = """
@table = internal constant [3 x i64] [i64 10, i64 20, i64 30]
@gap = constant [9001 x i8] zeroinitializer
@pointers = constant [2 x ptr] [ptr getelementptr (i64, ptr @table, i64 2), ptr @table]
declare double @fmod(double, double)
declare i64 @labs(i64)

define i64 @indexed(i64 %n) {
  %at = getelementptr i64, ptr @table, i64 %n
  %x = load i64, ptr %at
  ret i64 %x
}
define i64 @indirect(i64 %n) {
  %at = getelementptr ptr, ptr @pointers, i64 %n
  %pointer = load ptr, ptr %at
  %x = load i64, ptr %pointer
  ret i64 %x
}
define i64 @external(i64 %n) {
  %x = sitofp i64 %n to double
  %rest = call double @fmod(double %x, double 7.123456789)
  %y = fptosi double %rest to i64
  ret i64 %y
}
define i64 @address(i64 %n) { ret i64 ptrtoint (ptr @labs to i64) }
define i64 @tail(i64 %n) {
  %x = tail call i64 @indexed(i64 %n)
  ret i64 %x
}
""" + "".join(
    f"""
@of_{kind} = internal constant {kind} {value}
define i64 @load_{kind}(i64 %n) {{
  %x = load volatile {kind}, ptr @of_{kind}
  %wide = sitofp {kind} %x to double
  %y = fptosi double %wide to i64
  ret i64 %y
}}"""
    for kind, value in LOADS.items()
)


def linked(text, triple=None):
    machine = numba_frontend.machine_for(triple or host().triple, "", "")
    return linker.link(machine.emit_object(llvm.parse_assembly(text)))


def call(library, name, n=0):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.functions[name])(n)


def test_code_finds_its_data_and_the_c_library():
    library = Library(linked(MODULE).encoded())
    assert [call(library, "indexed", n) for n in range(3)] == [10, 20, 30]
    assert [call(library, "indirect", n) for n in range(2)] == [30, 10]
    assert {kind: call(library, f"load_{kind}") for kind in LOADS} == LOADS
    assert call(library, "external", 100) == int(math.fmod(100, 7.123456789))
    assert call(library, "address") == ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value
    assert call(library, "tail", 1) == 20


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"])
def test_any_machine_links_for_either_architecture(triple):
    assert {base for _, base, _ in linked(MODULE, triple).addresses} == {"", "fmod", "labs"}


def test_what_cannot_be_linked_is_named():
    with pytest.raises(jn.CompileError, match="calls absent_function"):
        Library(linked(MODULE.replace("labs", "absent_function")).encoded())
    with pytest.raises(jn.CompileError, match="global variables"):
        linked(MODULE + "@counter = global i64 0")
    with pytest.raises(jn.CompileError, match="only for x86-64 and AArch64"):
        linked(MODULE, "powerpc64le-unknown-linux-gnu")


def test_code_is_never_writable_and_is_unmapped_with_its_library():
    def permissions():
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [([int(x, 16) for x in row[0].split("-")], row[1]) for row in rows]
        return [flags for (start, end), flags in spans if start <= address < end]

    library = Library(linked(MODULE).encoded())
    address = library.functions["indexed"]
    assert permissions() == ["r-xp"]
    del library
    gc.collect()
    assert permissions() != ["r-xp"]
