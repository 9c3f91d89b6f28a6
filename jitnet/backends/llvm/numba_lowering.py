"""numba's lowering, made to emit less LLVM IR, since printing, parsing and optimizing cost by size.

A variable that is assigned once stays an SSA value, where numba would give it a stack slot. A tile
travels as its separate rows, and becomes an LLVM array only inside a tuple.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from numba.core import ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.lowering import BaseLower, Lower

from jitnet.backends.llvm.tiles import Rows, Tile


class KernelLowering(Lower):  # type: ignore[misc]
    """Lowers a kernel's blocks. Kernels have no reference counts, exceptions or debug records."""

    def init(self) -> None:
        BaseLower.init(self)
        blocks = self.func_ir.blocks
        assigned = (x.target.name for block in blocks.values() for x in block.find_insts(ir.Assign))
        self._assignments = Counter(assigned)
        self._dominators = compute_cfg_from_blocks(blocks).dominators()
        self._labels = {id(block): label for label, block in blocks.items()}
        self._values: dict[str, tuple[int, list[Any]]] = {}
        """For a variable that is assigned once: the block, and its parts."""
        self._slots: dict[str, list[Any]] = {}
        self._exits: dict[int, Any] = {}
        """The LLVM block in which each of numba's ends."""

    def lower_block(self, block: Any) -> None:
        self._label = self._labels[id(block)]
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, ir.Assign):
                name = statement.target.name
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            else:
                self.lower_inst(statement)
        self._exits[self._label] = self.builder.block

    def lower_binop(self, kind: Any, expr: Any, op: Any) -> Any:
        """Reuses the inferred signature. numba would type each operator a second time."""
        context, signature = self.context, self.fndesc.calltypes[expr]
        operands = [*map(self._cast_var, (expr.lhs, expr.rhs), signature.args)]
        result = context.get_function(op, signature)(self.builder, operands)
        return context.cast(self.builder, result, signature.return_type, kind)

    def storevar(self, value: Any, name: str) -> None:
        parts = Rows.of(self.builder, value) if isinstance(self.typeof(name), Tile) else [value]
        if self._assignments[name] == 1 and name not in self._slots:
            self._values[name] = self._label, parts
        else:
            for part, slot in zip(parts, self._slots_of(name), strict=True):
                self.builder.store(part, slot)

    def loadvar(self, name: str) -> Any:
        label, parts = self._values.get(name, (None, []))
        if label not in self._dominators[self._label]:
            parts = [self.builder.load(slot) for slot in self._slots_of(name)]
        return Rows(parts) if isinstance(self.typeof(name), Tile) else parts[0]

    def _slots_of(self, name: str) -> list[Any]:
        """A variable's stack slots, which start as zeros. An SSA value that it has is stored."""
        if name not in self._slots:
            kind, builder = self.context.get_value_type(self.typeof(name)), self.builder
            kinds = kind.elements if isinstance(self.typeof(name), Tile) else [kind]
            with builder.goto_entry_block():
                slots = self._slots[name] = [*map(builder.alloca, kinds)]
                for own, slot in zip(kinds, slots, strict=True):
                    builder.store(own(None), slot)
            if name in self._values:
                self._spill(*self._values[name], slots)
        return self._slots[name]

    def _spill(self, label: int, parts: list[Any], slots: list[Any]) -> None:
        with self.builder.goto_block(self._exits[label]):
            for part, slot in zip(parts, slots, strict=True):
                self.builder.store(part, slot)
