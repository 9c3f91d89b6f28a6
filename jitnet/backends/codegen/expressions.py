"""Emits scalar expressions as statements over tiles.

Each is emitted once, in the outermost loop that binds its variables. That is common-subexpression
elimination and loop-invariant code motion in one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jitnet.backends.codegen.quantize import Quantization, as_quantization
from jitnet.backends.codegen.source import FunctionBuilder, Infix, Lanes, parenthesized
from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, INT32, INT64, is_half, is_integer, short_name
from jitnet.compiler.ir.expr import ONE, Apply, Const, Expr, Poly, Var, const, walk
from jitnet.compiler.ir.printer import polynomial
from jitnet.compiler.symbolic import intervals, polynomials
from jitnet.compiler.symbolic.build import is_within
from jitnet.compiler.symbolic.polynomials import Terms
from jitnet.compiler.symbolic.rewriting import rewrite

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_PREFIX = {"neg": "-", "not": "~"}
_RENAMED = {"abs": "absolute", "pow": "power", "round": "rint", "gamma": "tgamma"}
_MAX_INLINE = 56  # characters; a longer expression gets its own line, for readability


class ExprEmitter:
    """Emits scalar operations. Subclasses add memory accesses and inner loops."""

    multiply_add = "fma"
    """The intrinsic for one step of a dot product. It is another if the target has no FMA."""

    def __init__(self) -> None:
        self.function = FunctionBuilder()
        self._uses: Counter[Expr] = Counter()
        self._expected: set[Expr] = set()
        self.runtime_sizes: dict[Expr, Expr] = {}
        """The load of each run-time size."""

    def expect(self, roots: Sequence[Expr]) -> None:
        """Counts the uses within `roots`, so that a value used twice gets a variable."""
        parts = [part for part in walk(roots) if part not in self._expected]
        self._expected.update(parts)
        self._uses.update([*roots, *(arg for part in parts for arg in part.args)])

    def value(self, root: Expr) -> str:
        """Emits what `root` needs, and returns its text for use in the innermost block."""
        function = self.function
        for expr in walk([root], self._pending):
            if not _is_leaf(expr) and function.find(expr) is None:
                with function.within(function.depth(expr.free)):
                    text = self._emit(expr)
                    if self._uses[expr] > 1 or len(text) > _MAX_INLINE:
                        text = self._name(text)
                    function.blocks[-1].values[expr] = text
        return self._emitted(root)

    def _pending(self, expr: Expr) -> Iterable[Expr]:
        """The operands to emit before `expr`. Other kinds of node emit their own."""
        plain = isinstance(expr, Apply) and expr.op != "nonnegative" and not _is_leaf(expr)
        is_due = plain and self.function.find(expr) is None and not self._quantization(expr)
        return expr.args if is_due else ()

    def _quantization(self, expr: Expr) -> Quantization | None:
        return as_quantization(expr) if self.multiply_add == "fma" else None

    def _emitted(self, expr: Expr) -> str:
        function = self.function
        if isinstance(expr, Const):
            return _typed_literal(expr)
        if _is_leaf(expr):
            return self._size(expr)
        text, home = function.find(expr), function.depth(expr.free)
        assert text is not None
        if home < len(function.blocks) - 1:  # loop-invariant, so compute it outside
            with function.within(home):
                text = function.blocks[-1].values[expr] = self._name(text)
        return text

    def is_runtime(self, size: Expr) -> bool:
        """Whether the kernel computes `size` itself, and the host knows only a bound."""
        return bool(self.runtime_sizes) and not self.runtime_sizes.keys().isdisjoint(walk([size]))

    def _size(self, size: Expr) -> str:
        function = self.function
        if not self.is_runtime(size):
            return function.scalar_arg(size)
        with function.within(0):
            if (name := function.find(size)) is None:
                [loaded] = rewrite([size], done=dict(self.runtime_sizes))
                name = function.blocks[0].values[size] = self._name(self.value(loaded))
        return name

    def _name(self, text: str) -> str:
        return text if text.isidentifier() else self.function.assign("v", text)

    def operand(self, expr: Expr) -> str:
        """Like `value`, in parentheses if needed."""
        return parenthesized(self.value(expr))

    def _emit(self, expr: Expr) -> str:
        """The text for `expr`. It must be an `Infix` if its outermost operator is binary."""
        match expr:
            case Var():  # a scalar loop binds its variable, so this one is vectorized
                lanes = self.function.lanes(expr.free)
                assert lanes is not None
                return f"lane_iota({self.start(expr)}, {lanes.width})"
            case Poly():
                return self.poly(polynomials.terms(expr))
            case Apply("nonnegative", (gap,)):
                return self._comparison(gap)
            case Apply() if found := self._quantization(expr):
                value, scale, zero, low, high = found
                bits = hex(np.float32(scale).view(np.int32))
                text = f"quantize({self.value(value)}, {bits}, {zero}, {low}, {high})"
                return text if expr.dtype == INT32 else f"{short_name(expr.dtype)}({text})"
            case Apply():
                return self._operation(expr)
        raise AssertionError(expr)

    def start(self, var: Var) -> str:
        """The value of a loop variable in the first lane."""
        name = self.function.find(("start", var))
        assert name is not None
        return name

    def poly(self, terms: Terms, first_lane: Var | None = None) -> str:
        """Emits a polynomial. Each symbolic coefficient becomes one scalar kernel argument."""
        coefficients: dict[tuple[Expr, ...], Terms] = {}
        for monomial, number in terms.items():
            moving = tuple(atom for atom in monomial if not atom.is_size)
            sizes = polynomials.without(monomial, moving) or ()
            coefficients.setdefault(moving, {})[sizes] = number
        merged = []
        for moving, size in coefficients.items():
            number = size.get((), 0) if set(size) == {()} else -1 if max(size.values()) < 0 else 1
            rest = polynomials.divide(polynomials.from_terms(size), const(number))[0]
            merged.append(((*moving, *[rest] * (rest is not ONE)), number))
        merged.sort(key=lambda t: self.function.depth(v for a in t[0] for v in a.free) or math.inf)

        def name(atom: Expr) -> str:
            return self.start(first_lane) if atom is first_lane else self.operand(atom)

        text = polynomial(merged, name) if merged else "0"
        operands = sum(max(len(atoms) + (abs(number) != 1), 1) for atoms, number in merged)
        return Infix(text) if operands > 1 else text

    def lane_stride(self, expr: Expr, lanes: Lanes) -> Expr | None:
        """The stride of `expr` from lane to lane, if it is affine."""
        others = expr.free - {lanes.var}
        step = None if self.function.lanes(others) else polynomials.stride(expr, lanes.var)
        return step if step is not None and step.is_size else None

    def _comparison(self, gap: Expr) -> str:
        lanes = self.function.lanes(gap.free)
        step = lanes and not gap.reads and self.lane_stride(gap, lanes)
        if lanes and step in (ONE, const(-1)):  # a prefix or a suffix of the lanes
            count = polynomials.sub(0, gap) if step is ONE else polynomials.add(gap, 1)
            text = f"tail_mask({self.poly(polynomials.terms(count), lanes.var)}, {lanes.width})"
            return f"~{text}" if step is ONE else text
        terms = polynomials.terms(gap)
        if gap.reads:  # loaded values may overflow, so terms cannot change sides
            return Infix(f"{self.poly(terms)} >= 0")
        lower = {monomial: -number for monomial, number in terms.items() if number < 0}
        upper = {monomial: number for monomial, number in terms.items() if number > 0}
        return Infix(f"{self.poly(lower)} <= {self.poly(upper)}")

    def _operation(self, expr: Apply) -> str:
        op, values = expr.op, expr.args[expr.op == "where" :]
        # A bare literal takes the type of the operand beside it.
        bare = not all(isinstance(arg, Const) for arg in values) and not is_half(values[0].dtype)
        args = [
            _literal(a) if isinstance(a, Const) and bare else self._emitted(a) for a in expr.args
        ]
        if values[0].dtype == BOOL and op in ("lt", "le"):
            args = [f"u8({arg})" for arg in args]
        if op in _INFIX:
            return Infix(f" {_INFIX[op]} ".join(map(parenthesized, args)))
        if op in _PREFIX:
            return f"{_PREFIX[op]}{parenthesized(args[0])}"
        if op in ("index_div", "index_mod"):
            op = self._divisions(*expr.args)[op == "index_mod"]
        elif op == "cast" and _needs_no_saturation(expr):
            op, args = short_name(expr.dtype), [f"clipped_to_i32({args[0]})"]
        elif "cast" in op:
            op = "as_" * (op == "bitcast") + short_name(expr.dtype)
        return f"{_RENAMED.get(op, op)}({', '.join(args)})"

    def _divisions(self, value: Expr, divisor: Expr) -> tuple[str, str]:
        """The cheapest intrinsics for an index's floordiv and mod."""
        return ("udiv", "urem") if intervals.nonnegative(value) else ("floordiv", "mod")

    @contextmanager
    def loop(
        self, var: Var, name: str, width: int = 1, bounds: tuple[str, str] | None = None
    ) -> Iterator[None]:
        """Opens a loop over `var`, or over `bounds`, vectorized to `width` lanes."""
        function = self.function
        start, stop = bounds or ("0", self.value(var.extent))
        limits = f"{start}, {stop}" + f", {width}" * (width > 1) if bounds or width > 1 else stop
        with function.block(f"for {name} in range({limits})") as block:
            block.bound.add(var)
            block.values["start", var] = name
            if width == 1:
                block.values[var] = name
            else:
                even = polynomials.divide(var.extent, const(width))[1] is const(0)
                count = None if even else function.assign("left", f"{parenthesized(stop)} - {name}")
                block.lanes[var] = Lanes(var, width, count)
            yield


def _needs_no_saturation(cast: Apply) -> bool:
    """Whether it converts a clipped float32 to an integer, by way of int32."""
    [value], is_narrow = cast.args, is_integer(cast.dtype) and cast.dtype.itemsize < 4
    return value.dtype == FLOAT32 and (is_narrow or cast.dtype == INT32) and is_within(value, INT32)


def _is_leaf(expr: Expr) -> bool:
    return isinstance(expr, Const) or (expr.is_size and expr.dtype == INT64)


def _literal(number: Const) -> str:
    value = number.value
    if number.dtype == BOOL:
        return repr(bool(value))
    if isinstance(value, int):
        value -= 2**64 * (value >= 2**63)
        return str(value) if value > -(2**63) else f"i64({value + 1} - 1)"
    if math.isnan(value):
        return f"{short_name(number.dtype)}(nan)"
    short = str(np.float32(value)) if number.dtype == FLOAT32 else repr(value)
    return short if number.dtype.type(float(short)) == value else repr(value)


def _typed_literal(number: Const) -> str:
    text = _literal(number)
    plain = number.dtype in (BOOL, INT64) or math.isnan(number.value)
    return text if plain else f"{short_name(number.dtype)}({text})"
