"""Random programs of modules, closures and containers give the same, jitted or not."""

import random

import pytest
from jitted_and_plain import JittedAndPlain

PIECES = """
class Layer(nn.Module):
    gain = 1.0
    def __init__(self, inner): self.inner = inner
    def forward(self, x): return jn.tanh(self.inner(x)) * self.gain

@dataclasses.dataclass
class Record:
    item: object

class Slotted:
    __slots__ = ("_item",)
    def __init__(self, item): self._item = item
    item = property(lambda self: self._item, lambda self, item: setattr(self, "_item", item))

class Holder(nn.Module):
    def __init__(self, item): self.item = item

def cell(item):
    def put(value):
        nonlocal item
        item = value
    return Box(get=lambda: item, put=put)
"""

# How to put a value in a holder, the ways to read it back, and how to replace it.
HOLDERS = [
    ("Box(item={})", ["{}.item", "getattr({}, 'item')", "vars({})['item']"], "{}.item = {}"),
    ("Record({})", ["{}.item", "dataclasses.replace({}).item"], "{}.item = {}"),
    ("Slotted({})", ["{}.item"], "{}.item = {}"),
    ("Holder({})", ["{}.item", "{}.modules()[0].item"], "{}.item = {}"),
    ("[0, {}]", ["{}[1]", "{}[-1]", "[v for v in {}][1]", "list({})[1]"], "{}[1] = {}"),
    ("dict(k={})", ["{}['k']", "{}.get('k')", "[*{}.values()][0]"], "{}.update(k={})"),
    ("collections.OrderedDict(k={})", ["{}['k']", "[v for _, v in {}.items()][0]"], "{}['k'] = {}"),
    ("cell({})", ["{}.get()"], "{}.put({})"),
]
LEAVES = ["{0}", "np.float32({0})", "np.full(20, {0}, 'f4')", "tensor({0}, -{0})"]


class Setting:
    """A number, an array or a tensor, some holders deep below a global name."""

    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.holders = rng.choices(HOLDERS, k=rng.randrange(7))
        self.leaf = rng.choice(LEAVES)

    def made(self, depth=0):
        text = self.leaf.format(self.rng.choice([0.5, 1.5, 2.0]))
        for make, _, _ in reversed(self.holders[depth:]):
            text = make.format(text)
        return text

    def path(self, depth=None, rng=None):
        text = self.name
        for _, reads, _ in self.holders[:depth]:
            text = (rng.choice(reads) if rng else reads[0]).format(text)
        return text

    def read(self):
        suffix = self.rng.choice(["[:2]", "[7]", ".mean()"]) if "full" in self.leaf else ""
        return self.path(rng=self.rng) + suffix

    def assigned(self, depth, value):
        if depth == 0:
            return f"globals()[{self.name!r}] = {value}"
        return self.holders[depth - 1][2].format(self.path(depth - 1), value)

    def change(self):
        """A statement that replaces the value or one of its holders, or refills an array."""
        if "full" in self.leaf and self.rng.random() < 0.5:
            return f"{self.path()}[:] += 1"
        depth = self.rng.randint(0, len(self.holders))
        return self.assigned(depth, self.made(depth))

    def update(self):
        """A statement by which the function itself changes the value."""
        step = "x * 0.25" if "tensor" in self.leaf else "0.25"
        return self.assigned(len(self.holders), f"{self.path()} * 0.5 + {step}")


def program_of(rng):
    settings = [Setting(f"s{n}", rng) for n in range(3)]
    lines = [PIECES, "tally = Box(calls=0)", *(f"{x.name} = {x.made()}" for x in settings)]
    callee = "(lambda x: x)"
    for level in range(rng.randint(1, 4)):
        update = rng.choice(["pass", "tally.calls += 1", rng.choice(settings).update()])
        statements = [update, f"y = {callee}(x) {rng.choice('+-*')} {rng.choice(settings).read()}"]
        rng.shuffle(statements)
        lines.append(f"def g{level}(x): {'; '.join(statements)}; return y")
        wrapper = rng.choice(
            ["{}", "Layer({})", "nn.Sequential(Layer({}))", "functools.partial({})"]
        )
        lines.append(f"{(callee := f'h{level}')} = {wrapper.format(f'g{level}')}")
    lines.append(f"def f(x): return {callee}(x)")
    others = [
        "pass",
        "Layer.gain += 0.5",
        "h0 = Layer(g0)",
        "Layer.forward = lambda s, x: -s.inner(x)",
    ]
    return "\n".join(lines), [
        rng.choice([*others, *(x.change() for x in settings * 2)]) for _ in range(8)
    ]


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize("seed", range(40))
def test_jitted_and_plain_calls_agree_as_state_changes(seed):
    source, changes = program_of(random.Random(seed))
    program = JittedAndPlain(source)
    for change in changes:
        program.check()
        program.run(change)
    program.check()
