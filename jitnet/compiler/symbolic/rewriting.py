"""The IR mutator: bottom-up rewriting, substitution and inlining. Results are re-simplified."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Assert,
    Carry,
    Expr,
    Fold,
    FoldResult,
    Load,
    Poly,
    Reduce,
    Var,
    While,
    const,
    serials,
    variables,
)
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.symbolic import build, index, polynomials


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """`expr` with new arguments. A bound variable may become an expression of new ones."""
    if tuple(args) == expr.args:
        return expr
    match expr:
        case Var(serial):
            return ZERO if args[0] is ONE else Var(serial, args[0])
        case Poly(terms):
            new = dict(zip(expr.args, args, strict=True))
            products = ([const(k), *map(new.__getitem__, monomial)] for monomial, k in terms)
            return index.recombine(polynomials.sum_of_products(products))
        case Apply(op):
            return build.apply(op, *args, dtype=expr.dtype if "cast" in op else None)
        case Load(source):
            return build.load(source, tuple(args[:-1]), args[-1])
        case Reduce(op):
            over = [v for x in args[:-1] for v in ([x] if isinstance(x, Var) else variables(x))]
            return build.reduce(op, dict.fromkeys(over), args[-1])
        case Fold(counter, states):
            # A fold of one step keeps a counter, though nothing reads it.
            counter = args[0] if isinstance(args[0], Var) else Var(counter.serial, ONE)
            middle = len(states) + 1
            return type(expr)(counter, states, tuple(args[1:middle]), tuple(args[middle:]))
        case FoldResult(_, position):
            assert isinstance(args[0], Fold)
            return FoldResult(args[0], position)
        case Assert(_, _, message):
            return build.asserted(args[0], args[1], message)
    raise AssertionError(expr)


def rewrite(
    roots: Iterable[Expr],
    change: Callable[[Expr, list[Expr]], Expr] = rebuild,
    *,
    enter: Callable[[Expr], bool] = lambda _: True,
    done: dict[Expr, Expr] | None = None,
) -> list[Expr]:
    """Rewrite `roots` bottom-up, replacing each expression by `change(expr, new_args)`.

    Subtrees for which `enter` is false are kept. `done` is the memo: it may be given replacements
    in advance, and collects the new ones.
    """
    roots = list(roots)
    new = {} if done is None else done
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:  # as in `walk`, with the memo for what has been seen
        expr, pending = stack[-1]
        for part in pending:
            if part not in new:
                if enter(part):
                    stack.append((part, iter(part.args)))
                    break
                new[part] = part
        else:
            stack.pop()
            if expr is not None and expr not in new:
                new[expr] = change(expr, [new[arg] for arg in expr.args])
    return [new[root] for root in roots]


def substitute(roots: Iterable[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """`roots` with `values` in place of free variables."""
    values = {var: value for var, value in values.items() if var.free and var is not value}
    targets = frozenset(values)
    return rewrite(roots, enter=lambda expr: not targets.isdisjoint(expr.free), done=values)


def _restrict(expr: Expr, mask: Expr, spared: Iterable[Expr]) -> Expr:
    """`where(mask, expr, 0)`, with `mask` also predicating each load, assert and while loop."""

    def guard(part: Expr, args: list[Expr]) -> Expr:
        match part:
            case Load(source):
                return build.load(source, tuple(args[:-1]), build.all_of([args[-1], mask]))
            case Assert(message=message):
                excused = build.apply("or", build.apply("not", mask), args[0])
                return build.asserted(excused, args[1], message)
        new = rebuild(part, args)
        return build.started_if(new, mask) if isinstance(new, While) else new

    [guarded] = rewrite([expr], guard, enter=lambda part: part.reads, done={v: v for v in spared})
    return build.apply("where", mask, guarded, const(0, expr.dtype))


def substitute_where(expr: Expr, values: Mapping[Expr, Expr], mask: Expr) -> Expr:
    """`where(mask, expr at values, 0)`. Where `mask` is false, `values` may be out of range."""
    if mask is TRUE:
        return substitute([expr], values)[0]
    # Mask with a placeholder first, so that only the loads of `expr` get it, not those in `values`.
    placeholder = Carry(next(serials), BOOL)
    return substitute([_restrict(expr, placeholder, values)], {**values, placeholder: mask})[0]


def inline(node: Compute, position: Sequence[Expr], mask: Expr = TRUE) -> Expr:
    """Inline the load `node[position]`: the node's body, at that index."""
    return substitute_where(node.body, dict(zip(node.axes, position, strict=True)), mask)
