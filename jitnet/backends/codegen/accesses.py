"""Emits loads, stores and bounds checks. Affine accesses are vectors, and others are gathers."""

from __future__ import annotations

from jitnet.backends.codegen.expressions import ExprEmitter
from jitnet.backends.codegen.source import Lanes, parenthesized
from jitnet.compiler.ir.dtypes import FLOAT32, DType, is_half, short_name
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Assert, Expr, Load, Source, Var
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import intervals, polynomials
from jitnet.compiler.symbolic.polynomials import Terms

_MAX_ZEROS = 1 << 13  # elements in the block of zeros that a masked-out row points at
_UNROLLED = 16  # stores, from which a kernel counts as unrolled


class MemoryEmitter(ExprEmitter):
    """Adds memory accesses and bounds checks to `ExprEmitter`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.pointers: dict[Source, str] = {}
        """Variables for buffers that are not operands of the kernel, such as packed panels."""
        self.padded: set[Source] = set()
        """Buffers that are padded to whole vectors, and need no tail mask."""
        self._targets = {store.target for store in kernel.stores}
        self._overwrites = not kernel.sequential
        self._is_unrolled = len(kernel.stores) >= _UNROLLED
        self.runtime_sizes = {x: Load(at, (ZERO,), TRUE) for x, at in kernel.runtime_sizes}
        for counter in kernel.counters:
            self.function.counters.append(name := self.function.fresh("iteration"))
            self.function.blocks[0].values[counter] = name

    def pointer(self, buffer: Source) -> str:
        """The variable that points at `buffer`."""
        stem = "out" if buffer in self._targets else "x"
        return self.pointers.get(buffer) or self.function.pointer(buffer.serial, buffer.dtype, stem)

    def _emit(self, expr: Expr) -> str:
        if isinstance(expr, Load):
            is_overwritten = self._overwrites and expr.source in self._targets
            return self._name(self._load(expr)) if is_overwritten else self._load(expr)
        if isinstance(expr, Assert):
            errors, holds = self.function.errors, self.operand(expr.holds)
            if (lanes := self.function.lanes(expr.holds.free)) and lanes.remaining:
                holds += f" | ~tail_mask({lanes.remaining}, {lanes.width})"
            number = errors.setdefault(expr.message, len(errors) + 1)
            self.function.line(f"require(error, {holds}, {number})")
            return self.value(expr.value)
        return super()._emit(expr)

    def _load(self, load: Load) -> str:
        function, [offset] = self.function, load.index
        lanes = function.lanes(load.free)
        if lanes is None:
            return f"load({self._address(load.source, offset, load.mask, None)})"
        if (step := self.lane_stride(offset, lanes)) is not None:
            if function.lanes(load.mask.free) is None and (step is ONE or load.mask is TRUE):
                address = self._address(load.source, offset, load.mask, lanes)
                extent = self._extent(load.source, lanes, step)
                return f"{self._access('load', load.source, offset, lanes)}({address}, {extent})"
            if step is ONE:
                address = self._address(load.source, offset, TRUE, lanes)
                return f"load_where({address}, {self._active(load.mask, lanes)})"
        offsets, mask = self.value(offset), self._active(load.mask, lanes)
        return f"gather({self.pointer(load.source)}, {offsets}, {mask})"

    def _access(self, verb: str, buffer: Source, offset: Expr, lanes: Lanes | None) -> str:
        """The intrinsic that loads or stores at `offset`. Devices override this."""
        return verb

    def _active(self, mask: Expr, lanes: Lanes) -> str:
        """`mask`, combined with the loop's tail mask."""
        if lanes.remaining is None:
            return self.value(mask)
        within = f"tail_mask({lanes.remaining}, {lanes.width})"
        return within if mask is TRUE else f"{self.operand(mask)} & {within}"

    def _extent(self, buffer: Source, lanes: Lanes, step: Expr) -> str:
        if step is not ONE:
            return f"{lanes.width}, {lanes.remaining or lanes.width}, {self.value(step)}"
        has_tail = lanes.remaining and buffer not in self.padded
        return f"{lanes.width}, {lanes.remaining}" if has_tail else str(lanes.width)

    def _address(self, buffer: Source, offset: Expr, mask: Expr, lanes: Lanes | None) -> str:
        """Splits an address into the text "pointer, offset".

        Terms that vary by row, or that the mask depends on, go into the pointer. A masked-out row
        points at zeros, so the loops inside need no test.
        """
        function, pointer = self.function, self.pointer(buffer)
        first_lane = lanes and lanes.var
        if mask is TRUE and function.rows(offset.free) == 1:
            return f"{pointer}, {self._offset(polynomials.terms(offset), first_lane)}"
        by_row = [atom for atom in polynomials.atoms(offset) if function.rows(atom.free) > 1]
        depth = function.depth(mask.free.union(*(atom.free for atom in by_row)))
        terms = polynomials.terms(offset)
        inner = {
            m: k for m, k in terms.items() if function.depth(v for a in m for v in a.free) > depth
        }
        if inner and mask is TRUE and () in terms:  # so that unrolled steps share the pointer
            inner[()] = terms[()]
        low, high = intervals.interval(polynomials.from_terms(inner))
        if mask is not TRUE and not 0 <= low <= high < _MAX_ZEROS:
            inner, high, depth = {}, 0, len(function.blocks) - 1
        with function.within(depth):
            outer = {m: k for m, k in terms.items() if m not in inner}
            parts = [pointer, self.poly(outer, first_lane)]
            if mask is not TRUE:
                parts += [self.value(mask), str(int(high) + (lanes.width if lanes else 1))]
            base = f"at({', '.join(parts)})"
            base = self._shared("p", base) if inner else base
        return f"{base}, {self.poly(inner, first_lane)}"

    def _offset(self, terms: Terms, first_lane: Var | None) -> str:
        """In an unrolled kernel, offsets share a named base, which saves numba half its time."""
        if not self._is_unrolled or len(terms) < 2:
            return self.poly(terms, first_lane)
        distance = terms.pop((), 0)
        name = self._shared("start", self.poly(terms, first_lane))
        return f"{name} {'+-'[distance < 0]} {abs(distance)}" if distance else name

    def _shared(self, stem: str, text: str) -> str:
        """The variable that holds `text`, which is assigned the first time."""
        if not (name := self.function.find(text)):
            name = self.function.blocks[-1].values[text] = self.function.assign(stem, text)
        return name

    def store(self, store: Store) -> None:
        """Emits `store` in the innermost block. Its mask must be the same in all lanes."""
        function, [offset], value = self.function, store.index, store.value
        rows = function.rows(store.mask.free)
        if store.mask is not TRUE and rows == 1:
            self.value(value)  # its bounds check runs even where nothing is stored
            with function.block(f"if {self.value(store.mask)}"):
                self.store(Store(store.target, store.index, value, TRUE, store.combine))
            return
        lanes = function.lanes(offset.free)
        step = lanes and self.lane_stride(offset, lanes)
        extent = f", {self._extent(store.target, lanes, step)}" if lanes and step else ""
        address, text = self._address(store.target, offset, TRUE, lanes), self.value(value)
        if store.combine is not None:
            text = combine_text(store.combine, f"load({address}{extent})", text, value.dtype)
        verb = self._access("store", store.target, offset, lanes)
        if rows > 1:  # each row of the tile has its own mask
            parts = self.value(store.mask), f"at({address})", text
            mask, pointer, tile = (self._name(part) for part in parts)
            for row in range(rows):
                with function.block(f"if extract_row({mask}, {row})"):
                    own = f"extract_row({pointer}, {row}), 0, extract_row({tile}, {row})"
                    function.line(f"{verb}({own}{extent})")
            return
        function.line(f"{verb}({address}, {text}{extent})")


def combine_text(op: str, left: str, right: str, dtype: DType) -> str:
    """The text that combines `left` and `right` by the reduction operator `op`."""
    if is_half(dtype):
        return f"{short_name(dtype)}({combine_text(op, f'f32({left})', f'f32({right})', FLOAT32)})"
    symbol = {"add": "+", "mul": "*"}.get(op)
    return f"{left} {symbol} {parenthesized(right)}" if symbol else f"{op}({left}, {right})"
