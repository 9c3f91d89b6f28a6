"""Flattens a plan's IR into plain data: its sizes become a `SizeProgram`, and its nodes numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jitnet.backends.protocol import ARENA, Backend, PackedConstant, ScheduledKernel
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import Apply, Const, Expr, Poly, RuntimeSize, Symbol
from jitnet.compiler.ir.graph import Constant, Node, Temporary
from jitnet.compiler.ir.integer_ops import ON_INTEGERS
from jitnet.compiler.ir.kernel import Commit, Graph, HostLoop, Launch, Step, launches
from jitnet.compiler.symbolic.polynomials import product
from jitnet.runtime import compiled_plan as tags
from jitnet.runtime.compiled_plan import PlanData
from jitnet.runtime.memory_planner import Lifetime
from jitnet.runtime.sizes import INTEGER_OP, POLYNOMIAL, PRIMITIVE, SYMBOL, SizeProgram


class SizeCompiler(dict[Expr, int]):
    """Maps each size that is looked up to its position in `program`'s result."""

    def __init__(self) -> None:
        super().__init__()
        self._initial: list[Any] = []
        self._instructions: list[tuple[int, int, Any]] = []

    def __missing__(self, size: Expr) -> int:
        if isinstance(size, RuntimeSize):
            return self.setdefault(size, self[size.bound])
        if isinstance(size, Const):
            self._initial.append(size.value)
        else:
            opcode, operands = self._instruction(size)
            self._instructions.append((len(self._initial), opcode, operands))
            self._initial.append(0)
        return self.setdefault(size, len(self._initial) - 1)

    def _instruction(self, size: Expr) -> tuple[int, Any]:
        match size:
            case Symbol(number):
                return SYMBOL, number
            case Poly(terms):
                return POLYNOMIAL, tuple((k, self.shape(monomial)) for monomial, k in terms)
            case Apply(op, args, dtype) if op in ON_INTEGERS and not is_float(dtype):
                return INTEGER_OP, (op, self.shape(args))
            case Apply(op, args, dtype):
                types = tuple(arg.dtype.name for arg in args)
                return PRIMITIVE, (op, self.shape(args), types, dtype.name)
        raise AssertionError(f"not a size: {size}")

    def shape(self, sizes: Iterable[Expr]) -> tuple[int, ...]:
        """The positions of several sizes."""
        return tuple(map(self.__getitem__, sizes))

    def program(self) -> SizeProgram:
        """The program for all sizes so far."""
        return SizeProgram(tuple(self._initial), tuple(self._instructions))


class Flattener:
    """Makes the `data` of a plan, and lists the `kernels` and `constants` that it numbers."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        scheduled: Mapping[Launch, ScheduledKernel],
        in_place: Mapping[int, int],
        backend: Backend,
    ) -> None:
        self._graph, self._scheduled, self._sizes = graph, scheduled, SizeCompiler()
        self._numbers = {launch: number for number, launch in enumerate(scheduled)}
        self.kernels = {kernel: n for n, kernel in enumerate(backend.runtime_library)}
        self.constants: list[tuple[Launch, int | PackedConstant]] = []
        visible = [*graph.inputs, *(node for node, _ in graph.outputs)]
        self._slots: dict[Node | Expr, int] = {node: n for n, node in enumerate(visible, ARENA + 1)}
        spans = lifetimes(steps, {launch for launch in scheduled if launch.is_concurrent})
        placed = {*self._slots, *self._in_registers()}
        inner = [node for node in spans if node not in placed and not node.constant]
        self._buffers = {node: number for number, node in enumerate(inner)}
        self._add_slots(steps)
        sizes, library, flat_steps = self._sizes, len(self.kernels), tuple(map(self._step, steps))
        used = {node for launch in scheduled for node in launch.operands}
        kinds: dict[tuple[int, int], tuple[int, Node]] = {}
        buffers = [(kinds.setdefault(self._kind(x), (len(kinds), x))[0], *spans[x]) for x in inner]
        self.data = PlanData(
            inputs=tuple((sizes.shape(node.shape), node.dtype.name) for node in graph.inputs),
            outputs=tuple((sizes.shape(shape), node.dtype.name) for node, shape in graph.outputs),
            in_place=tuple(in_place.items()),
            results=tuple(self._extent(node) for node, _ in graph.outputs),
            kinds=tuple(self._extent(node) for _, node in kinds.values()),
            buffers=tuple(buffers),
            slots=len(self._slots) + 1,
            loop_slots=tuple((self._slots[x], n) for n, x in enumerate(inner) if x in self._slots),
            kernels=tuple(backend.describe(kernel, sizes.__getitem__) for kernel in self.kernels),
            library=library,
            steps=flat_steps,
            can_fail=any(kernel.errors for kernel in scheduled.values()),
            used_inputs=tuple(n for n, node in enumerate(graph.inputs) if node in used),
            sizes=sizes.program(),  # last, since the others add to it
        )

    def _kind(self, node: Node) -> tuple[int, int]:
        return self._sizes[product(node.shape)], node.dtype.itemsize

    def _extent(self, node: Node) -> tags.Extent:
        return *self._kind(node), str(node.origin or "an op"), self._sizes.shape(node.shape)

    def _in_registers(self) -> set[Node]:
        """The private states of scans, where no kernel takes a buffer for them."""
        private, taken = set[Node](), set[Node]()
        for launch, kernel in self._scheduled.items():
            stores = (store for store in launch.kernel.stores if store.is_private)
            if own := [launch.operands[store.target.serial] for store in stores]:
                private.update(own)
                taken.update(launch.operands[x] for x in kernel.operands if isinstance(x, int))
        return private - taken

    def _add_slots(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, HostLoop):
                for item in (step.loop, *step.loop.carried, *step.loop.yields):
                    self._slots.setdefault(item, ARENA + 1 + len(self._slots))
                self._slots.setdefault(step.loop.body.counter, self._slots[step.loop])
                self._add_slots(step.steps)

    def _step(self, step: Step) -> tuple[Any, ...]:
        if isinstance(step, Launch):
            return self._launch(step, self._scheduled[step])
        loop, body, slots = step.loop, tuple(map(self._step, step.steps)), self._slots
        if isinstance(loop, Commit):
            return tags.COMMIT, body, tuple(map(self._save_of, launches(step.steps)))
        pairs = zip(loop.carried, loop.yields, strict=True)
        return (
            tags.LOOP,
            self._place(loop.count) if isinstance(loop.count, Node) else self._sizes[loop.count],
            slots[loop],
            tuple((slots[state], slots[update]) for state, update in pairs),
            None if loop.condition is None else self._place(loop.condition),
            body,
        )

    def _launch(self, launch: Launch, kernel: ScheduledKernel) -> tuple[Any, ...]:
        ops = dict.fromkeys(map(str, launch.origins)) if kernel.errors else ()
        return (
            tags.LAUNCH,
            self.kernels.setdefault(kernel, len(self.kernels)),
            tuple(self._operand(launch, operand) for operand in kernel.operands),
            self._launch(launch, kernel.small_version) if kernel.small_version else None,
            tuple(map(self._slots.__getitem__, launch.counters)),
            launch.parameters,
            self._numbers[launch],
            tuple(f"in {', '.join(ops) or 'an op'}: {message}" for message in kernel.errors),
            launch.is_concurrent,
        )

    def _operand(self, launch: Launch, operand: int | PackedConstant) -> tags.Place:
        if isinstance(operand, int) and not isinstance(launch.operands[operand], Constant):
            return self._place(launch.operands[operand])
        self.constants.append((launch, operand))
        return tags.CONSTANT, len(self.constants) - 1

    def _place(self, node: Node) -> tags.Place:
        if node in self._slots:
            return tags.SLOT, self._slots[node]
        return tags.BUFFER, self._buffers[node]

    def _save_of(self, undo: Launch) -> int:
        """The number of the launch that writes the log which `undo` reads: its first user."""
        log = next(node for node in undo.operands if node not in self._graph.inputs)
        return next(n for launch, n in self._numbers.items() if log in launch.operands)


def lifetimes(steps: Sequence[Step], same_level: Collection[Launch]) -> dict[Node, Lifetime]:
    """The lifetime of each node of `steps`. A launch in `same_level` overlaps the previous one."""
    spans: dict[Node, Lifetime] = {}
    pairs: list[tuple[Node, Node]] = []

    def touch(node: Node, first: int, last: int) -> None:
        start, stop = spans.get(node, (first, last))
        spans[node] = min(start, first), max(stop, last)

    def visit(steps: Sequence[Step], now: int) -> tuple[int, set[Node]]:
        touched: set[Node] = set()
        for step in steps:
            start = now = now - (step in same_level)
            if isinstance(step, Launch):
                used = list(step.operands)
            else:
                loop = step.loop
                now, inner = visit(step.steps, now)
                pairs.extend(zip(loop.carried, loop.yields, strict=True))
                outer = (node for node in inner if node.scope is not loop.body)
                used = [x for x in outer if not isinstance(x, Temporary) or spans[x][0] < start]
                used += [*loop.carried, *loop.yields]
                used += [node for node in (loop.count, loop.condition) if isinstance(node, Node)]
            for node in used:
                touch(node, start, now)
            touched.update(used)
            now += 1
        return now, touched

    visit(steps, 0)
    for state, update in reversed(pairs):  # they are swapped, so both must outlast either
        touch(update, *spans[state])
        touch(state, *spans[update])
    return spans
