"""Check hoisting: moves a long plan's bounds checks to its start.

    ...; y[i] = t[assert(ids[i] < n)]    ->    assert(ids[i] < n); ...; y[i] = t[ids[i]] if inside

A step that writes Variables waits for its last check, so after an early one the host can prepare
the next step. It is safe for a check that reads only inputs and constants, and is sure to be run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from jitnet.compiler.analysis.loops import asserts_in, trip_count
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import TRUE, Assert, Expr, Var, loads, variables, walk
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Buffer, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import flat_launch, row_major
from jitnet.compiler.symbolic import build, intervals
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

_MAX_TRIP_COUNT = 1 << 20


def hoist_checks(steps: Steps, inputs: Collection[Node]) -> Steps:
    """Puts each movable check in a launch of its own, ahead of `steps`."""
    if len(steps) < OPTIONS.min_launches_to_hoist_checks:
        return steps
    first, rest = [], list(steps)
    for number, step in enumerate(steps):
        if found := separate_checks(step, lambda node: node in inputs):
            first += found[:-1]
            rest[number] = found[-1]
    return first + rest


def separate_checks(step: Step, is_ready: Callable[[Node], bool]) -> list[Launch] | None:
    """A launch for each check of `step`, and then `step` without them, if all can run early."""
    if not isinstance(step, Launch) or not (checks := asserts_in(step.kernel)):
        return None
    if not all(_can_move(check, step, is_ready) for check in checks):
        return None
    unchecked = flat_launch(step, without_asserts(step.kernel))
    return [*(_check_launch(check, step) for check in checks), unchecked]


def _can_move(check: Assert, launch: Launch, is_ready: Callable[[Node], bool]) -> bool:
    """Whether `check` is small, runs at every value of its loops, and reads only what is ready."""
    kernel, own = launch.kernel, variables(check.holds)
    loops = {*kernel.axes, *(part for part in walk(kernel.roots) if isinstance(part, Var))}
    if not all(var.extent.is_size and intervals.interval(var.extent)[0] > 0 for var in loops):
        return False
    read = (launch.operands[load.source.serial] for load in loads(check.holds))
    is_given = check.holds.free == {*own} and all(x.constant or is_ready(x) for x in read)
    return is_given and trip_count(own) <= _MAX_TRIP_COUNT


def _check_launch(check: Assert, launch: Launch) -> Launch:
    """A launch that runs `check`. For each element it stores a byte that nothing reads."""
    axes = tuple(variables(check.holds))
    unread = Temporary(tuple(axis.extent for axis in axes), BOOL)
    value = build.asserted(check.holds, TRUE, check.message)
    store = Store(Buffer(len(launch.operands), BOOL), row_major(axes), value)
    checking = flat_launch(launch, Kernel(axes, (store,)), unread)
    return replace(checking, reason="it is a later kernel's bounds check")


def without_asserts(kernel: Kernel) -> Kernel:
    """`kernel` without its bounds checks. Its masks still keep it within its buffers."""

    def stripped(old: Expr, args: list[Expr]) -> Expr:
        return args[1] if isinstance(old, Assert) else rebuild(old, args)

    return kernel.with_roots(rewrite(kernel.roots, stripped, enter=lambda expr: expr.reads))
