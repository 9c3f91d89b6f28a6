"""Finds the launches that hand large values to each other, and follows an axis through them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jitnet.compiler.ir.expr import Const, Expr, Var, loads, variables
from jitnet.compiler.ir.graph import Node, source_of
from jitnet.compiler.ir.kernel import HostLoop, Launch, Steps, launches
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate

_MAX_LAUNCHES = 48


def size_of(*extents: Expr) -> int:
    """The product of `extents`, with each symbol taken as long."""
    return estimate(*extents, symbol=LONG_SYMBOL)


def bytes_of(node: Node) -> int:
    """The size of a buffer, with each symbol taken as long."""
    return size_of(*node.shape) * int(node.dtype.itemsize)


def is_large(node: Node) -> bool:
    """Whether a buffer would crowd the last-level cache."""
    return 2 * bytes_of(node) > OPTIONS.llc_bytes


def written_by(steps: Steps) -> set[Node]:
    """The nodes that `steps` store."""
    targets = (store.target for launch in launches(steps) for store in launch.kernel.stores)
    return {x for x in targets if isinstance(x, Node)}


def nodes_of(steps: Steps) -> set[Node]:
    """The nodes that `steps` use in any way."""
    found = written_by(steps)
    for step in steps:
        if isinstance(step, HostLoop):
            found |= {*nodes_of(step.steps), *step.loop.sources}
        else:
            found |= {*map(source_of, loads(*step.kernel.roots))}
    return found


class Access(NamedTuple):
    """A load or a store."""

    node: Node
    position: tuple[Expr, ...]


class Axis(NamedTuple):
    """One axis of a region: its position in each node, and its loops in each launch."""

    positions: dict[Node, int]
    loops: dict[Launch, set[Var]]
    reversed: set[Node | tuple[Launch, Var]]
    """The nodes and loops that run from its far end."""
    shifts: dict[Node, set[int]]
    """How far from a loop's own position a node is read, if anywhere else."""

    @property
    def is_plain(self) -> bool:
        """Whether every index along it is just a loop's variable."""
        return not (self.reversed or self.shifts)

    def is_axis_of(self, launch: Launch) -> bool:
        """Whether it is an axis of the launch's kernel, and not the range of a reduction."""
        return not self.loops[launch].isdisjoint(launch.kernel.axes)


class Dataflow:
    """What each launch of a straight run reads and writes."""

    def __init__(self, run: Sequence[Launch], escaping: Collection[Node]) -> None:
        self.run, self.escaping = run, escaping
        """`escaping` has the nodes that are also used outside the run."""
        self.accesses: dict[Launch, list[Access]] = {}
        self.writes: dict[Launch, set[Node]] = {}
        self.reads: dict[Launch, set[Node]] = {}
        self.users: defaultdict[Node, list[Launch]] = defaultdict(list)
        for launch in run:
            stored = [Access(x.target, x.index) for x in launch.kernel.stores]  # type: ignore[arg-type]
            loaded = [Access(source_of(x), x.index) for x in loads(*launch.kernel.roots)]
            self.accesses[launch] = stored + loaded
            self.writes[launch], self.reads[launch] = (
                {x.node for x in own} for own in (stored, loaded)
            )
            for node in dict.fromkeys(x.node for x in stored + loaded):
                self.users[node].append(launch)
        self.inner = {node for launch in run for node in self.writes[launch]}.difference(escaping)

    def region(self, seed: Launch, elements: int) -> Region | None:
        """The launches that share values of about `elements` with `seed`, and those between."""
        members, large = [seed], dict[Node, None]()
        for launch in members:
            for node, _ in self.accesses[launch]:
                if node in self.inner and node not in large and 2 * size_of(*node.shape) > elements:
                    large[node] = None
                    members += [x for x in self.users[node] if x not in members]
            if len(members) > _MAX_LAUNCHES:
                return None
        later = set(self.dependents(members, self.run))
        between = later.intersection(self.dependents(members, self.run[::-1]))
        inside = [launch for launch in self.run if launch in between]
        if len(inside) > _MAX_LAUNCHES:
            return None
        before = [launch for launch in self.run if launch not in later]
        after = [launch for launch in self.run if launch in later and launch not in between]
        return Region(self, before, inside, after, list(large))

    def dependents(self, members: Sequence[Launch], order: Sequence[Launch]) -> Iterator[Launch]:
        """`members`, and each launch that must stay behind one of them in `order`."""
        read, written = set[Node](), set[Node]()
        for launch in order:
            reads, writes = self.reads[launch], self.writes[launch]
            if launch in members or written & (reads | writes) or read & writes:
                read |= reads
                written |= writes
                yield launch


class Region(NamedTuple):
    """Launches that can run side by side, with the rest of their run split around them."""

    flow: Dataflow
    before: list[Launch]
    inside: list[Launch]
    after: list[Launch]
    large: list[Node]

    @property
    def passed(self) -> set[Node]:
        """The nodes that one of its launches writes, and that it then uses again."""
        flow = self.flow
        written = (node for launch in self.inside for node in flow.writes[launch])
        return {
            node
            for node in written
            if sum(x in self.inside for x in flow.users[node]) > 1
            or any(node in flow.reads[x] for x in self.inside)
        }

    @property
    def private(self) -> set[Node]:
        """The nodes that nothing outside it uses."""
        users = self.flow.users
        return {x for x in self.passed & self.flow.inner if all(y in self.inside for y in users[x])}

    def follow(self, launch: Launch, var: Var, through: Collection[Node]) -> Axis | None:
        """The axis of `var`, followed `through` nodes; None unless each index is a plain step."""
        axis, pending = Axis({}, defaultdict(set), set(), {}), [(launch, var)]
        axis.loops[launch].add(var)
        for launch, var in pending:
            for node, index in self.flow.accesses[launch]:
                found = [n for n, i in enumerate(index) if var in i.free and node in through]
                if not found or (node in axis.positions and found == [axis.positions[node]]):
                    continue
                if (
                    len(found) > 1
                    or node in axis.positions
                    or not (step := as_step(index[found[0]]))
                ):
                    return None
                axis.positions[node] = found[0]
                if step.is_reversed != ((launch, var) in axis.reversed):
                    axis.reversed.add(node)
                if (reached := self._users_of(node, axis, var.extent)) is None:
                    return None
                pending += reached
        return axis

    def _users_of(self, node: Node, axis: Axis, length: Expr) -> list[tuple[Launch, Var]] | None:
        """Adds to `axis` the loops that index `node` along it, and returns the new ones."""
        new = []
        for user in (x for x in self.flow.users[node] if x in self.inside):
            for index in (x.position for x in self.flow.accesses[user] if x.node is node):
                step = as_step(index[axis.positions[node]])
                if step is None or step.var.extent is not length:
                    return None
                is_reversed, loop = step.is_reversed != (node in axis.reversed), (user, step.var)
                if step.var not in axis.loops[user]:
                    axis.loops[user].add(step.var)
                    axis.reversed.update([loop] * is_reversed)
                    new.append(loop)
                elif is_reversed != (loop in axis.reversed):
                    return None
                if step.offset:
                    shift = -step.offset if node in axis.reversed else step.offset
                    axis.shifts.setdefault(node, set()).add(shift)
        return new


class UnitStep(NamedTuple):
    """The index `var + offset`, or `length - 1 - var + offset`."""

    var: Var
    is_reversed: bool
    offset: int


def as_step(position: Expr) -> UnitStep | None:
    """`position` as a `UnitStep`, if it is one."""
    match variables(position):
        case [var]:
            for is_reversed, plain in (False, var), (True, sub(var.extent, add(var, 1))):
                if isinstance(offset := sub(position, plain), Const):
                    return UnitStep(var, is_reversed, offset.value)
    return None
