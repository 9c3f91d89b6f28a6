"""Narrows the end of a traced model to the last token, whose logits are the only ones wanted."""

from __future__ import annotations

from collections.abc import Collection

from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, variables, walk
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import inline, rebuild, rewrite, substitute


def narrowed(node: Node, count: Expr, needed: Collection[Node]) -> Node:
    """`node`, whose ancestors now hold only the one of `count` tokens that it reads.

    Those that are `needed` for all tokens stay as they are.
    """
    made: dict[tuple[Node, int, Expr], Node] = {}
    samples: dict[Expr, Expr] = {}

    def has_tokens(size: Expr) -> bool:
        return count in walk([size])

    def part(source: Compute, axis: int, position: Expr) -> tuple[Node, Expr]:
        """The slices of `source` at `position`, which may vary with the sample; and their index."""
        sample = next(iter(position.free), ZERO)
        length = build.extent(sample)
        own = samples.setdefault(length, index.variable(length))
        key = source, axis, substitute([position], {sample: own})[0]
        if key not in made:
            shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
            axes = tuple(map(index.variable, shape))
            at = (*axes[:axis], *substitute([position], {sample: axes[axis]}), *axes[axis + 1 :])
            body = reading_parts(inline(source, at))
            made[key] = Compute(shape, source.dtype, axes, body, origin=source.origin)
        return made[key], sample

    def change(old: Expr, args: list[Expr]) -> Expr:
        new = rebuild(old, args)
        if not (isinstance(new, Load) and isinstance(source := source_of(new), Compute)):
            return new
        if source in needed or source.scope is not None or new.mask is not TRUE:
            return new
        for axis, position in enumerate(new.index):
            is_one = len(position.free) <= 1 and not position.reads
            if is_one and has_tokens(source.shape[axis]):
                if any(has_tokens(var.extent) for var in variables(position)):
                    continue
                smaller, sample = part(source, axis, position)
                return build.load(smaller, (*new.index[:axis], sample, *new.index[axis + 1 :]))
        return new

    def reading_parts(body: Expr) -> Expr:
        return rewrite([body], change, enter=lambda expr: expr.reads)[0]

    assert isinstance(node, Compute)
    return Compute(node.shape, node.dtype, node.axes, reading_parts(node.body), origin=node.origin)
