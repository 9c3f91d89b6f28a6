"""Follows the bytecode of a running frame, one instruction ahead of the interpreter.

Python does not show its value stack, so each frame gets a shadow stack that holds the values which
follow from names, constants, attributes and subscripts. An instruction with no handler here makes
its operands escape. A new Python's new instructions therefore cost precision, not correctness.
"""

from __future__ import annotations

import dis
import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias

from jitnet.eager.guards.attributes import UNKNOWN, Shadow
from jitnet.eager.guards.calls import Calls, is_output
from jitnet.eager.guards.cells import Candidates, Cells
from jitnet.eager.guards.kinds import MISSING
from jitnet.eager.guards.locations import Access, Tracked
from jitnet.eager.guards.state import OutsideState

Handler: TypeAlias = Callable[["ShadowFrame", "Instruction"], None]

_NULL = Shadow(object())
"""The interpreter's filler for a call with no `self`."""
_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "BUILD_TUPLE": tuple,
    "BUILD_LIST": list,
    "BUILD_SLICE": lambda parts: slice(*parts),
}
_ON_INTEGERS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HANDLERS: dict[str, Handler] = {}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    """Registers a method for the instructions `names`, of any supported Python."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _named(*prefixes: str) -> list[str]:
    return [name for name in dis.opmap if name.startswith(prefixes)]


class Instruction(NamedTuple):
    """A decoded instruction."""

    name: str
    argument: int
    value: Any
    """What the argument stands for: a name, a constant, or an operator's symbol."""
    effect: int
    """By how much it grows the stack."""
    consumer: str
    """The name of the next instruction."""
    handler: Handler


@functools.lru_cache(maxsize=4096)
def _decoded(code: CodeType, identity: int) -> dict[int, Instruction]:
    """The instructions of `code` by offset. A prefix stands for the instruction that it extends."""
    decoded: dict[int, Instruction] = {}
    following: Any = None
    for raw in reversed(list(dis.get_instructions(code))):
        if (name := raw.opname) != "EXTENDED_ARG":
            jumps = raw.opcode in dis.hasjrel or name.startswith(("CHECK_", "END_", "CLEANUP_"))
            following = Instruction(
                name,
                raw.arg or 0,
                raw.argrepr if name == "BINARY_OP" else raw.argval,
                dis.stack_effect(raw.opcode, raw.arg),
                following.name if following else "",
                _HANDLERS.get(name, ShadowFrame._forget if jumps else ShadowFrame._generic),
            )
        decoded[raw.offset] = following
    return decoded


def _end_of_comprehension(instructions: dict[int, Instruction], target: int) -> int | None:
    """The offset at which a loop that exits to `target` goes on, if it is a comprehension's."""
    for offset in (target + 2, target + 4) if instructions[target].name == "END_FOR" else ():
        if (name := instructions[offset].name) not in ("POP_TOP", "POP_ITER"):
            return offset if name == "SWAP" else None
    return None


@dataclass
class Frames:
    """What the shadow frames of one trace share."""

    state: OutsideState
    running: dict[FrameType, ShadowFrame] = field(default_factory=dict)
    nested: dict[CodeType, Candidates] = field(default_factory=dict)
    """The code of the functions that those frames may make, with its closure variables."""
    is_complete: bool = True
    """Whether every instruction has been followed."""


class ShadowFrame:
    """The local trace function of one frame."""

    def __init__(self, frames: Frames, frame: FrameType, is_user: bool, debugger: Any) -> None:
        self._frames, self._frame, self._state = frames, frame, frames.state
        self._is_user, self._debugger = is_user, debugger
        self._mirror = Calls(frames.state)
        self._stack: list[Shadow] = []
        self._instructions = _decoded(frame.f_code, id(frame.f_code))
        self._suspended: dict[int, list[Shadow]] = {}
        """The stack below each inlined comprehension that is running, by where that ends."""
        self._last: Instruction | None = None
        self._has_keywords = self._has_muted = False
        self._imported: tuple[str, str | None] = "", None
        self._loading: str | None = None
        """The variable that the last instruction both stored and loaded."""
        self._cells = Cells(frame, frames.state, frames.nested)

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            self._follow(event, arg)
        except Exception:  # a mirror ran into the user's code, which the real operation may not do
            self._frames.is_complete = False
            self._stack.clear()
        if self._debugger is not None and event != "opcode":
            self._debugger = self._debugger(frame, event, arg)
        if event == "return":
            frame.f_trace = None  # which would otherwise keep the frame alive in a cycle
            self._frames.running.pop(frame, None)
        return frame.f_trace

    def enter(self, callee: FrameType) -> None:
        """Is told of each frame that the present instruction starts."""
        if self._mirror.cache_call:
            self._mirror.cache_call.enter(callee)

    def _follow(self, event: str, arg: Any) -> None:
        instruction = self._instructions.get(self._frame.f_lasti)
        if event == "line" or (event == "opcode" and instruction is self._last):
            return  # an instruction may be reported again after its prefix
        self._finish_last()
        if event == "opcode" and instruction is not None:
            if below := self._suspended.pop(self._frame.f_lasti, None):
                self._forget()
                self._stack = below
            self._last = instruction
            instruction.handler(self, instruction)
            return
        while self._suspended:
            self._stack += self._suspended.popitem()[1]
        self._forget()
        if event == "return":
            self._return(arg)

    def _finish_last(self) -> None:
        self._mirror.settle()
        if self._loading:
            self._stack[-1], self._loading = Shadow(self._local(self._loading)), None
        if self._has_muted:
            self._state.is_muted = self._has_muted = False

    def _return(self, result: Any) -> None:
        """Hands the result to the caller's shadow stack, or else lets it escape."""
        code, outer = self._frame.f_code, self._frame.f_back
        caller = self._frames.running.get(outer) if outer else None
        is_result = code.co_name != "__init__" and not code.co_flags & _RESUMABLE
        if caller and caller._mirror.callee is code and caller._stack and is_result:
            caller._stack[-1] = Shadow(result)
        else:
            self._mirror.escape([Shadow(result)])
            self._mirror.settle()

    def _pop(self, count: int) -> list[Shadow]:
        """The top entries, deepest first. Those that were forgotten are unknown."""
        cut = max(len(self._stack) - count, 0)
        taken, self._stack[cut:] = self._stack[cut:], []
        return [Shadow()] * (count - len(taken)) + taken

    def _top(self) -> Shadow:
        return self._stack.pop() if self._stack else Shadow()

    def _push(self, shadow: Shadow, with_null: bool = False) -> None:
        self._stack += [_NULL, shadow] if with_null else [shadow]

    def _forget(self, instruction: Instruction | None = None) -> None:
        self._mirror.escape(self._pop(len(self._stack)))

    def _generic(self, instruction: Instruction) -> None:
        """Any other instruction that does not jump has at most one result, or one operand."""
        only_pushes = instruction.effect == 1 and instruction.name.startswith(("BUILD_", "LOAD_"))
        count = 0 if only_pushes else max(1 - instruction.effect, 1)
        self._mirror.escape(self._pop(count))
        self._stack += [Shadow()] * (count + instruction.effect)

    # The stack and local variables

    @_handles("NOP", "RESUME", "PRECALL", "NOT_TAKEN", "RETURN_CONST", "DELETE_FAST")
    @_handles("JUMP_FORWARD", *_named("JUMP_BACKWARD"))
    def _nothing(self, instruction: Instruction) -> None:
        pass

    @_handles(*_named("LOAD_FAST", "STORE_FAST"))
    def _move_locals(self, instruction: Instruction) -> None:
        names = instruction.value if type(instruction.value) is tuple else (instruction.value,)
        actions = [word for word in instruction.name.split("_") if word in ("LOAD", "STORE")]
        code = self._frame.f_code
        for action, name in zip(actions, names, strict=True):
            if action == "STORE":
                self._mirror.use(self._top())
            else:
                is_cell = name in code.co_cellvars or name in code.co_freevars
                self._push(Shadow(UNKNOWN if is_cell else self._local(name)))
        if actions == ["STORE", "LOAD"] and names[0] == names[1]:
            self._loading = names[0]

    def _local(self, name: str) -> Any:
        return self._frame.f_locals.get(name, UNKNOWN)

    @_handles("LOAD_CONST", "LOAD_SMALL_INT")
    def _load_constant(self, instruction: Instruction) -> None:
        self._push(Shadow(instruction.value))

    @_handles("PUSH_NULL")
    def _push_null(self, instruction: Instruction) -> None:
        self._push(_NULL)

    @_handles("POP_TOP")
    def _discard(self, instruction: Instruction) -> None:
        self._top()

    @_handles("RETURN_VALUE", "YIELD_VALUE", *(x for x in _named("POP_JUMP") if "NONE" in x))
    def _use_top(self, instruction: Instruction) -> None:
        self._mirror.use(self._top())

    @_handles("COPY")
    def _copy(self, instruction: Instruction) -> None:
        entries = self._pop(instruction.argument)
        self._stack += [*entries, entries[0]]

    @_handles("SWAP")
    def _swap(self, instruction: Instruction) -> None:
        first, *middle, last = self._pop(instruction.argument)
        self._stack += [last, *middle, first]

    # Globals, closure variables and imports

    def _globals(self) -> Tracked:
        return self._state.root(self._frame.f_globals, "")

    @_handles("LOAD_GLOBAL", "LOAD_NAME")
    def _load_global(self, instruction: Instruction) -> None:
        frame, name = self._frame, instruction.value
        has_locals = instruction.name == "LOAD_NAME" and frame.f_locals is not frame.f_globals
        if has_locals and name in frame.f_locals:
            found = Shadow(frame.f_locals[name])
        elif self._is_user:
            found = self._mirror.load(self._globals(), Access.ITEM, name)
        else:
            found = Shadow(frame.f_globals.get(name, MISSING))
        if found.value is MISSING:
            found = found._replace(value=frame.f_builtins.get(name, UNKNOWN))
        self._push(found, with_null=instruction.effect == 2)

    @_handles("STORE_GLOBAL", "DELETE_GLOBAL")
    def _store_global(self, instruction: Instruction) -> None:
        stored = self._top() if instruction.effect else Shadow()
        if self._is_user:
            location = self._state.location(self._globals(), Access.ITEM, instruction.value)
            self._state.store(location, stored.pending)

    @_handles("LOAD_DEREF")
    def _load_cell(self, instruction: Instruction) -> None:
        self._push(Shadow(self._local(instruction.value), self._cells.load(instruction.value)))

    @_handles("LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
    def _load_cell_in_class(self, instruction: Instruction) -> None:
        """A class body shows no values of cells, so all those of that name are read."""
        name = instruction.value
        cells = [x[name] for found in self._state.closures.values() for x in found if name in x]
        self._mirror.escape(
            [self._mirror.load(x, Access.ATTRIBUTE, "cell_contents", name) for x in cells]
        )
        self._generic(instruction)

    @_handles("STORE_DEREF", "DELETE_DEREF")
    def _store_cell(self, instruction: Instruction) -> None:
        stored = self._top() if instruction.effect else Shadow()
        self._cells.store(instruction.value, stored.pending)

    @_handles("IMPORT_NAME")
    def _import(self, instruction: Instruction) -> None:
        level, _ = self._pop(2)
        name = "." * level.value + instruction.value
        self._imported = name, self._frame.f_globals.get("__package__")
        self._push(Shadow())

    @_handles("IMPORT_FROM")
    def _import_from(self, instruction: Instruction) -> None:
        module = sys.modules.get(importlib.util.resolve_name(*self._imported), UNKNOWN)
        self._push(self._mirror.attribute(Shadow(module), instruction.value))

    # Attributes and items

    @_handles("LOAD_ATTR", "LOAD_METHOD")
    def _load_attribute(self, instruction: Instruction) -> None:
        found = self._mirror.attribute(self._top(), instruction.value)
        self._push(found, with_null=instruction.effect == 1)

    @_handles("LOAD_SUPER_ATTR")
    def _load_super_attribute(self, instruction: Instruction) -> None:
        self._mirror.delegate(self._pop(3)[-1])
        found = self._mirror.read_anywhere([instruction.value])
        self._push(found, with_null=instruction.effect == -1)

    @_handles("STORE_ATTR", "DELETE_ATTR")
    def _store_attribute(self, instruction: Instruction) -> None:
        owner = self._top()
        stored = self._top() if instruction.name == "STORE_ATTR" else Shadow()
        self._mirror.store_attribute(owner, instruction.value, stored)

    @_handles("BINARY_SUBSCR")
    def _load_item(self, instruction: Instruction) -> None:
        self._push(self._mirror.item(*self._pop(2)))

    @_handles("BINARY_SLICE")
    def _load_slice(self, instruction: Instruction) -> None:
        index = _built(_BUILDERS["BUILD_SLICE"], self._pop(2))
        self._push(self._mirror.item(self._top(), index))

    @_handles("STORE_SUBSCR")
    def _store_item(self, instruction: Instruction) -> None:
        stored, owner, index = self._pop(3)
        self._mirror.store_item(owner, index, stored)

    # Operators that read only a part of their operands

    @_handles(*_BUILDERS)
    def _build(self, instruction: Instruction) -> None:
        self._push(_built(_BUILDERS[instruction.name], self._pop(instruction.argument)))

    @_handles("BINARY_OP")
    def _binary(self, instruction: Instruction) -> None:
        """A sum or a difference passes its pending reads on, since it may update a counter."""
        if (symbol := instruction.value.rstrip("=")) == "[]":
            return self._load_item(instruction)
        left, right = self._pop(2)
        value = UNKNOWN
        if type(left.value) is type(right.value) is int and symbol in _ON_INTEGERS:
            value = _ON_INTEGERS[symbol](left.value, right.value)
        elif type(left.value) is type(right.value) is str and symbol == "+":
            value = left.value + right.value
        if symbol in ("+", "-"):
            return self._push(self._derived([left, right])._replace(value=value))
        return self._push(self._mirror.escape([left, right])._replace(value=value))

    @_handles(*_named("FORMAT_"), "CONVERT_VALUE", "BUILD_STRING")
    def _format(self, instruction: Instruction) -> None:
        """So does a formatted string, which may only be printed."""
        parts = self._pop(1 - instruction.effect)
        result = self._derived(parts)
        is_plain = instruction.name == "BUILD_STRING" or not (
            instruction.argument or instruction.effect
        )
        if is_plain and all(type(part.value) in (str, int) for part in parts):
            result = result._replace(value="".join(str(part.value) for part in parts))
        self._push(result)

    def _derived(self, operands: list[Shadow]) -> Shadow:
        self._mirror.escape(Shadow(operand.value) for operand in operands)
        return _built(lambda values: UNKNOWN, operands)

    @_handles("TO_BOOL", "UNARY_NOT", *(x for x in _named("POP_JUMP") if "NONE" not in x))
    def _truth(self, instruction: Instruction) -> None:
        self._stack += [self._mirror.measure(self._top())] * (1 + instruction.effect)

    @_handles("IS_OP")
    def _is(self, instruction: Instruction) -> None:
        self._push(self._mirror.compare_identity(*self._pop(2)))

    @_handles("CONTAINS_OP")
    def _in(self, instruction: Instruction) -> None:
        self._push(self._mirror.contains(*self._pop(2)))

    @_handles("GET_ITER")
    def _iterate(self, instruction: Instruction) -> None:
        self._stack += [self._mirror.iterate(self._top())] * (1 + instruction.effect)

    @_handles("FOR_ITER")
    def _next(self, instruction: Instruction) -> None:
        """From Python 3.12 on, a comprehension runs on top of the call that will take it."""
        self._mirror.escape(self._pop(min(len(self._stack), 2)))  # its result, and the iterator
        if self._stack and (end := _end_of_comprehension(self._instructions, instruction.value)):
            self._suspended[end], self._stack = [*self._stack, Shadow()], []
        self._forget()

    @_handles("UNPACK_SEQUENCE", "UNPACK_EX")
    def _unpack(self, instruction: Instruction) -> None:
        count = instruction.argument if instruction.name == "UNPACK_SEQUENCE" else None
        items = self._mirror.unpack(self._top(), count) or [UNKNOWN] * (1 + instruction.effect)
        self._stack += map(Shadow, reversed(items))

    @_handles("MATCH_CLASS")
    def _match_class(self, instruction: Instruction) -> None:
        subject, kind, keywords = self._pop(3)
        self._mirror.read_anywhere([*keywords.value, *getattr(kind.value, "__match_args__", ())])
        self._push(self._mirror.escape([subject, kind]))

    # Calls

    @_handles("KW_NAMES")
    def _name_keywords(self, instruction: Instruction) -> None:
        self._has_keywords = True

    @_handles("DICT_MERGE")
    def _merge_keywords(self, instruction: Instruction) -> None:
        parts = self._pop(2)
        self._mirror.iterate(parts[1], keys_only=False)
        self._push(_built(tuple, parts))

    @_handles("CALL", "CALL_KW", "CALL_FUNCTION_EX")
    def _call(self, instruction: Instruction) -> None:
        count = instruction.argument + 2 if instruction.name == "CALL" else 1 - instruction.effect
        function, *args = [entry for entry in self._pop(count) if entry is not _NULL]
        if self._has_keywords or instruction.name == "CALL_KW":
            args.append(Shadow())  # so that no mirror takes the keywords for positional ones
        self._has_keywords = False
        if is_output(function.value):
            self._state.is_muted = self._has_muted = True
            self._push(Shadow())
        elif function.value is globals:
            self._push(Shadow(self._globals().value))
        elif function.value is super and not args:
            self._push(
                self._mirror.delegate(Shadow(self._local(self._frame.f_code.co_varnames[0])))
            )
        elif instruction.name == "CALL_FUNCTION_EX":
            self._push(self._mirror.call_unpacked(function, args))
        else:
            self._push(self._mirror.call(function, args, instruction.consumer))


def _built(build: Callable[[list[Any]], Any], parts: list[Shadow]) -> Shadow:
    pending = tuple(location for part in parts for location in part.pending)
    return Shadow(build([part.value for part in parts]), pending)
