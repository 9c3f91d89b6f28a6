"""Buffer aliasing: a value takes over the buffer of the one that it updates.

    y = copy(x); y[i] = v; z = f(x)    ->    z = f(x); x[i] = v

A scatter starts by copying its base. That copy goes if every other reader of the base can run
before the first update, which is delayed if need be. What is read later is first staged in a small
buffer. An input is overwritten only by the output that it is donated to, and a loop's state only by
its next value. An elementwise kernel may then overwrite its operand too.

Both values get one name, so later passes see each write-after-read dependency.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.cloning import enclosing
from jitnet.compiler.ir.expr import TRUE, Expr, Load, loads, variables
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Buffer, Graph, HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.in_place.accesses import (
    Access,
    capacity,
    controls,
    loads_of,
    renamed,
    split_dependents,
    swapped,
)
from jitnet.compiler.passes.launch_builder import flat_launch, row_major
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.target import CostModel

_STAGED = "a write in place is about to change what it reads"


def alias_buffers(steps: Steps, graph: Graph, cost_model: CostModel) -> Steps:
    """Drops the copies among flat `steps` that writing in place makes needless."""
    outputs = [node for node, _ in graph.outputs]
    donors = {outputs[output]: graph.inputs[donor] for output, donor in graph.donations.items()}
    inputs = set(graph.inputs)
    least = OPTIONS.min_donated_bytes if graph.is_atomic else 0
    large = {new: old for new, old in donors.items() if capacity(old) * old.dtype.itemsize >= least}
    is_simt = cost_model.is_simt
    steps = [x for step in steps for x in _apart_from_loops(step, large, is_simt)]
    region = _Region(steps, set(outputs), lambda x: not (x.constant or x in inputs), is_simt)
    for output, donor in donors.items():
        region.donate(donor, output, needs_copy=output not in large)
    return region.finish()


def _stores_once(kernel: Kernel, is_simt: bool) -> bool:
    """Whether each element has one owner. A CPU's tiles may overlap, as those of a GEMM do."""
    loops = inner_loops(kernel)
    is_statistics = len(loops) > 1 and all(x.free >= {*kernel.axes} for x in loops)
    return not (kernel.sequential or kernel.is_flash) and (not loops or (is_simt and is_statistics))


def _apart_from_loops(step: Step, donors: Mapping[Node, Node], is_simt: bool) -> Steps:
    """Splits an update off a kernel that also stores its gradient, if tiles may overlap."""
    if not (donors and isinstance(step, Launch)):
        return [step]
    if step.kernel.sequential or _stores_once(step.kernel, is_simt):
        return [step]
    kernel = step.kernel
    own = tuple(x for x in kernel.stores if step.operands[x.target.serial] in donors)
    others = tuple(x for x in kernel.stores if x not in own)
    if not (own and others) or any(x.mask is not TRUE or x.combine for x in kernel.stores):
        return [step]
    stored: dict[Expr, Expr] = {x.value: Load(x.target, x.index, TRUE) for x in others}
    update = _with_loads(replace(step, kernel=Kernel(kernel.axes, own)), stored)
    pairs = {(donors[new], new) for new in Access(update).writes}
    if not pairs <= set(_updated(update, is_simt)):
        return [step]
    axes = tuple(x for x in kernel.axes if any(x in store.index[0].free for store in others))
    return [flat_launch(step, replace(kernel, axes=axes, stores=others, pattern=None)), update]


def _in_loop(step: HostLoop, is_simt: bool) -> HostLoop:
    loop, own = step.loop, {*step.loop.carried, *controls(step)}

    def is_local(node: Node) -> bool:
        return node not in own and loop.body in enclosing(node.scope)

    region = _Region(step.steps, set(loop.yields), is_local, is_simt)
    pairs = zip(loop.carried, loop.yields, strict=True)
    names = {new: old for old, new in pairs if region.donate(old, new, needs_copy=True)}
    step = replace(step, steps=tuple(region.finish()))
    return renamed(step, names) if names else step  # type: ignore[return-value]


def _is_alike(first: Node, second: Node) -> bool:
    return first.dtype == second.dtype and product(first.shape) is product(second.shape)


def _copied(step: Step) -> tuple[Node, Node] | None:
    """The source and the target, if `step` copies one whole buffer to the same offsets."""
    if not isinstance(step, Launch) or step.kernel.sequential or step.kernel.counters:
        return None
    match step.kernel.stores:
        case [Store(target, at, Load(source, read, mask), written, None)] if at == read:
            old, new = step.operands[source.serial], step.operands[target.serial]
            is_whole = product(x.extent for x in step.kernel.axes) is product(new.shape)
            if mask is written is TRUE and is_whole and not at[0].reads and _is_alike(old, new):
                return old, new
    return None


def _updated(step: Step, is_simt: bool) -> Iterator[tuple[Node, Node]]:
    """Each operand and result of an elementwise `step` that it accesses at the same offsets."""
    if not (isinstance(step, Launch) and _stores_once(step.kernel, is_simt)):
        return
    offsets: dict[Node, set[tuple[Expr, ...]]] = {}
    for load in loads(*step.kernel.roots):
        offsets.setdefault(step.operands[load.source.serial], set()).add(load.index)
    for store in step.kernel.stores:
        new = step.operands[store.target.serial]
        is_only = sum(other.target == store.target for other in step.kernel.stores) == 1
        if is_only and store.mask is TRUE and not (store.combine or store.index[0].reads):
            alike = (x for x in offsets if x is not new and _is_alike(x, new))
            yield from ((old, new) for old in alike if offsets[old] == {store.index})


class _Region:
    """The steps of a plan, or of one loop's body. `results` must hold their values at its end."""

    def __init__(
        self, steps: Steps, results: set[Node], is_local: Callable[[Node], bool], is_simt: bool
    ) -> None:
        self._is_simt = is_simt
        self._items = [
            Access(_in_loop(x, is_simt) if isinstance(x, HostLoop) else x) for x in steps
        ]
        loops = [item.step for item in self._items if isinstance(item.step, HostLoop)]
        fixed = {node for loop in loops for node in (*controls(loop), *swapped(loop))}
        self._results, self._kept, self._is_local = results, results | fixed, is_local

    def _is_free(self, node: Node) -> bool:
        """Whether `node` is an intermediate buffer that only these steps use."""
        return self._is_local(node) and node not in self._kept

    def finish(self) -> Steps:
        """The steps, once the remaining copies of intermediate buffers have been tried too."""
        for item in self._items[::-1]:
            match _copied(item.step):
                case old, new if self._is_free(old) and (
                    new in self._results or self._is_free(new)
                ):
                    self._merge(old, new, new)
        return [item.step for item in self._items]

    def donate(self, donor: Node, result: Node, needs_copy: bool) -> bool:
        """Tries to compute `result` in the buffer `donor`; if `needs_copy`, only to save one."""
        path = self._path(donor, result, needs_copy, set())
        return path is not None and all(
            self._merge(old, result, donor if old is donor else result) for old in path
        )

    def _first_writer(self, node: Node, start: int = 0) -> int | None:
        items = self._items
        return next((n for n in range(start, len(items)) if node in items[n].writes), None)

    def _path(self, donor: Node, new: Node, needs_copy: bool, seen: set[Node]) -> list[Node] | None:
        """The values that `new` is a copy or an elementwise update of, in turn, up to `donor`."""
        if (position := self._first_writer(new)) is None:
            return None
        copied = _copied(step := self._items[position].step)
        sources = [
            old
            for old, own in ([copied] if copied else _updated(step, self._is_simt))
            if own is new
        ]
        needs_copy &= not copied
        if donor in sources:
            return None if needs_copy else [donor]
        for old in (x for x in sources if self._is_free(x) and x not in seen):
            seen.add(old)
            if rest := self._path(donor, old, needs_copy, seen):
                return [old, *rest]
        return None

    def _merge(self, old: Node, new: Node, name: Node) -> bool:
        """Gives `old` and `new` the one buffer `name`, unless `old` is needed for too long."""
        start = self._first_writer(new)
        if start is None or self._first_writer(old, start) is not None:
            return False
        first = self._items[start]
        is_copy = _copied(first.step) == (old, new)
        if not (is_copy or (old, new) in _updated(first.step, self._is_simt)):
            return False
        write = self._first_writer(new, start + 1) if is_copy else start
        if write is not None and not self._read_before(old, write, None if is_copy else first):
            return False
        position = self._items.index(first)
        self._items[position : position + 1] = (
            [] if is_copy else [Access(_overwriting(first.step, old, new))]
        )
        for item in self._items:
            item.rename(new if name is old else old, name)
        return True

    def _read_before(self, old: Node, write: int, spared: Access | None) -> bool:
        """Reorders the steps so that only `spared` reads `old` from the step at `write` on."""
        items = self._items
        stop = max((n + 1 for n in range(write, len(items)) if old in items[n].reads), default=0)
        if not stop:
            return True
        free, held = split_dependents(items[write:stop])
        late = [item for item in held if old in item.reads and item is not spared]
        written = set[Node]().union(*(item.writes for item in held))
        stages, readers, elements = list[Access](), dict[Access, Access](), 0
        for item in late:
            if not (staged := _staged(item.step, old)):
                return False
            stages += map(Access, staged[:-1])
            readers[item] = Access(staged[-1])
            elements += sum(trip_count(stage.kernel.axes) for stage in staged[:-1])
        if elements >= capacity(old) or any(stage.reads & written for stage in stages):
            return False
        items[write:stop] = *free, *stages, *(readers.get(item, item) for item in held)
        return True


def _with_loads(launch: Launch, new: Mapping[Expr, Expr], *added: Node) -> Launch:
    kernel = launch.kernel
    return flat_launch(launch, kernel.with_roots(rewrite(kernel.roots, done=dict(new))), *added)


def _overwriting(step: Step, old: Node, new: Node) -> Launch:
    """`step`, loading from its target what it loaded from `old`, so that its schedule knows."""
    assert isinstance(step, Launch)
    [target] = (x.target for x in step.kernel.stores if step.operands[x.target.serial] is new)
    return _with_loads(step, {x: Load(target, x.index, x.mask) for x in loads_of(step, old)})


def _staged(step: Step, old: Node) -> list[Launch] | None:
    """A launch for each load of `old` in `step`, and then `step` reading what those store."""
    if not isinstance(step, Launch) or step.kernel.is_flash:
        return None
    counters, stages = step.kernel.counters, list[Launch]()
    nodes, reads = list[Node](), dict[Expr, Expr]()
    for load in loads_of(step, old):
        axes = tuple(var for var in variables(load) if var not in counters)
        if not (load.free <= {*axes, *counters} and all(x.extent.is_size for x in axes)):
            return None
        buffer, offset = Buffer(len(step.operands) + len(nodes), load.dtype), row_major(axes)
        nodes.append(Temporary(tuple(axis.extent for axis in axes), load.dtype))
        kernel = Kernel(axes, (Store(buffer, offset, load),), counters=counters)
        stages.append(replace(flat_launch(step, kernel, *nodes), reason=_STAGED))
        reads[load] = Load(buffer, offset, TRUE)
    return [*stages, _with_loads(step, reads, *nodes)]
