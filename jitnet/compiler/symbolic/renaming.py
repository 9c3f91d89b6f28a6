"""Alpha-renaming, so that equivalent kernels become identical and are compiled only once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Apply, Carry, Expr, Fold, Load, Source, Var
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite


class Renaming:
    """Numbers variables, carries and sources in order of first use."""

    def __init__(self) -> None:
        self.buffers: dict[Source, Buffer] = {}
        self._done: dict[Expr, Expr] = {}
        self._names = 0

    def buffer(self, source: Source) -> Buffer:
        """The kernel parameter for `source`."""
        fresh = Buffer(len(self.buffers), source.dtype, source.constant, source.is_reduced_range)
        return self.buffers.setdefault(source, fresh)

    def exprs(self, roots: Iterable[Expr]) -> list[Expr]:
        return rewrite(roots, self._rename, enter=lambda expr: not expr.is_size, done=self._done)

    def variables(self, old: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(var for var in self.exprs(old) if isinstance(var, Var))

    def kernel(self, kernel: Kernel) -> Kernel:
        """`kernel`, renamed."""
        counters, axes = self.variables(kernel.counters), self.variables(kernel.axes)
        stores = kernel.with_roots(self.exprs(kernel.roots)).stores
        stores = tuple(replace(store, target=self.buffer(store.target)) for store in stores)
        ordered = self.variables(kernel.sequential)
        return replace(kernel, axes=axes, stores=stores, sequential=ordered, counters=counters)

    def _rename(self, expr: Expr, args: list[Expr]) -> Expr:
        match expr:
            case Var() | Carry():
                self._names += 1
                return Var(self._names, *args) if args else Carry(self._names, expr.dtype)
            case Load(source):
                return Load(self.buffer(source), tuple(args[:-1]), args[-1])
            case Apply(op, _, dtype) if not _is_sorted(expr):
                return Apply(op, tuple(args), dtype)
            case Fold(states=states):
                renamed = tuple(s for s in self.exprs(states) if isinstance(s, Carry))
                fold = rebuild(expr, args)
                assert isinstance(fold, Fold)
                return type(fold)(fold.counter, renamed, fold.initial, fold.yields)
        return rebuild(expr, args)


def canonical(roots: Iterable[Expr]) -> Hashable:
    """A key that is equal for `roots` that differ only in the names of their variables."""
    names = Renaming()
    return *names.exprs(roots), *names.buffers


def are_equivalent(left: Expr, right: Expr) -> bool:
    """Whether two expressions differ only in the names of the variables that they bind."""

    def key(expr: Expr) -> Hashable:
        return canonical([*sorted(expr.free, key=lambda var: var.order), expr])

    return left is right or (left.free == right.free and key(left) == key(right))


def _is_sorted(expr: Apply) -> bool:
    """Whether the arguments are sorted by name, and so must be sorted again after renaming."""
    is_index = expr.dtype == INT64 and not expr.reads
    return expr.op == "and" or (is_index and expr.op in ("minimum", "maximum"))
