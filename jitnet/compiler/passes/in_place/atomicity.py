"""Makes a plan that overwrites its inputs atomic: if it fails, they keep their elements.

    x[i] = v; y = t[assert(j < n)]    ->    assert(j < n); commit; x[i] = v; y = t[j]

Nothing after the `Commit` can fail, and the runtime finishes a run that has passed it. To that end
checks move ahead of the first write, or else a whole update moves behind the last check. A write
that still comes before it first saves what it overwrites in an undo log.

Large gradients come after the commit point too, if no check needs them first. So a step can write
them over the last step's.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from jitnet.compiler.analysis.loops import asserts_in, inner_loops, trip_count
from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import TRUE, ZERO, Load, While, const
from jitnet.compiler.ir.graph import Node, Scope, Temporary
from jitnet.compiler.ir.kernel import Buffer, Commit, HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.hoist_checks import separate_checks, without_asserts
from jitnet.compiler.passes.in_place.accesses import Access, capacity, split_dependents
from jitnet.compiler.passes.launch_builder import flat_launch, over, row_major
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import product

_SAVES = "it saves what a write in place replaces, since a later check may fail"
_UNDOES = "it runs only if the step fails, to undo a write in place"


def protect_inputs(steps: Steps, inputs: Collection[Node], recycled: Collection[Node]) -> Steps:
    """Adds the commit point to flat `steps`, if they write to any of `inputs`."""
    items = list(map(Access, steps))
    if not (donated := {node for item in items for node in item.writes}.intersection(inputs)):
        return steps
    large = (x for x in recycled if capacity(x) * x.dtype.itemsize >= OPTIONS.min_donated_bytes)
    committed = donated.union(large)
    first = next(n for n, item in enumerate(items) if item.writes & committed)
    before, after = items[:first], _checks_first(items[first:])
    stop = max((n + 1 for n, item in enumerate(after) if _may_fail(item.step)), default=0)
    exposed, safe = _delay_updates(after[:stop], donated)
    logged, undo = _logged(exposed, donated)
    rest = [item.step for item in (*safe, *after[stop:])]
    write = next((n for n, x in enumerate(rest) if Access(x).writes & committed), len(rest))
    point = Commit((), BOOL, Scope(ZERO, exact=False, parent=None), ZERO, (), (), (), None)
    commit = HostLoop(point, tuple(reversed(undo)))
    return [*(item.step for item in before), *logged, *rest[:write], commit, *rest[write:]]


def _may_fail(step: Step) -> bool:
    """Whether `step` has a bounds check, or may never end unless it is interrupted."""
    if isinstance(step, Launch):
        is_endless = any(isinstance(loop, While) for loop in inner_loops(step.kernel))
        return is_endless or bool(asserts_in(step.kernel))
    count = step.loop.count
    is_open = isinstance(count, Node) and not isinstance(count, Temporary)
    return is_open or step.loop.condition is not None or any(map(_may_fail, step.steps))


def _checks_first(items: list[Access]) -> list[Access]:
    """Moves each check to the front, unless one of `items` computes what it reads."""
    written: set[Node] = set()
    checks: dict[object, Launch] = {}
    rest, is_ready = [], lambda node: node not in written
    for item in items:
        found = separate_checks(item.step, is_ready)
        written.update(item.writes)
        for check in found[:-1] if found else ():
            checks.setdefault((check.kernel, check.operands[:-1]), check)
        rest.append(Access(found[-1]) if found else item)
    return [*map(Access, checks.values()), *rest]


def _is_loggable(step: Step, donated: set[Node]) -> bool:
    """Whether `step` is a scatter to a part of a donated buffer."""
    if not isinstance(step, Launch) or step.kernel.ragged or len(step.kernel.stores) > 1:
        return False
    target = step.operands[step.kernel.stores[0].target.serial]
    is_whole = product(axis.extent for axis in step.kernel.axes) is product(target.shape)
    return target in donated and not is_whole and trip_count(step.kernel.axes) < capacity(target)


def _delay_updates(items: list[Access], donated: set[Node]) -> tuple[list[Access], list[Access]]:
    """Splits `items` into those that stay, and the large writes that no check has to wait for."""
    delayed: list[Access] = []
    for position in reversed(range(len(items))):
        item = items[position]
        if item.writes & donated and not _is_loggable(item.step, donated):
            free, held = split_dependents(items[position:])
            if not any(_may_fail(x.step) for x in held):
                items, delayed = [*items[:position], *free], [*held, *delayed]
    return items, delayed


def _logged(items: list[Access], donated: set[Node]) -> tuple[list[Step], list[Launch]]:
    """The steps with a launch that saves the old elements before each write, and their inverses."""
    steps, undo, unsaved = list[Step](), list[Launch](), set(donated)
    for item in items:
        if isinstance(step := item.step, Launch) and _is_loggable(step, unsaved):
            pairs = [_log(step)]
        else:
            pairs = [_snapshot(x) for x in sorted(item.writes & unsaved, key=lambda x: x.serial)]
            unsaved -= item.writes
        steps += (*(save for save, _ in pairs), step)
        undo += (inverse for _, inverse in pairs)
    return steps, undo


def _log(launch: Launch) -> tuple[Launch, Launch]:
    """Launches that save and restore the elements that a scatter writes. A skipped one has -1."""
    axes, [store] = launch.kernel.axes, without_asserts(launch.kernel).stores
    shape, at, dtype = tuple(axis.extent for axis in axes), row_major(axes), store.target.dtype
    nodes = Temporary(shape, dtype), Temporary(shape, INT64)
    values, offsets = (Buffer(n, x.dtype) for n, x in enumerate(nodes, len(launch.operands)))
    saves = (
        Store(values, at, Load(store.target, store.index, store.mask)),
        Store(offsets, at, build.apply("where", store.mask, store.index[0], const(-1))),
    )
    offset = Load(offsets, at, TRUE)
    restore = Store(store.target, (offset,), Load(values, at, TRUE), index.at_least(offset, 0))
    save, undo = (flat_launch(launch, Kernel(axes, x), *nodes) for x in (saves, (restore,)))
    return replace(save, reason=_SAVES), replace(undo, reason=_UNDOES)


def _snapshot(node: Node) -> tuple[Launch, Launch]:
    """Launches that save and restore all of `node`."""
    at = index.variable(product(node.shape))
    source, target = Buffer(0, node.dtype), Buffer(1, node.dtype)
    store = Store(target, (at,), Load(source, (at,), TRUE))
    kernel, copy = over([at], store), Temporary(node.shape, node.dtype)
    save, undo = Launch(kernel, (), _SAVES, (node, copy)), Launch(kernel, (), _UNDOES, (copy, node))
    return flat_launch(save, kernel), flat_launch(undo, kernel)
