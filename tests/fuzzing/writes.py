"""Random steps that write to Variables and read them, beside the same statements on arrays."""

import numpy as np

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS

LENGTHS = (1, 2, 3, 5, 8, 17, 33)
NAMES = "abc"


@jn.op
def rolled_rows(x, count):
    """A loop whose state is scattered to: row `k + 1` gets row `k`, plus one."""

    def body(k, state):
        row = (k + 1) % x.shape[0]
        return jl.scatter(state, x.shape[1:], lambda *j: ((row, *j), state[k, *j] + 1), "set")

    return jl.loop(min(count, x.shape[0]), x, body)


def numpy_rolled_rows(x, count):
    x = x.copy()
    for k in range(min(count, len(x))):
        x[(k + 1) % len(x)] = x[k] + 1
    return x


class Author:
    """Writes statements on `a`, `b` and `c`, which have one shape, and the operands `i` and `j`."""

    def __init__(self, random):
        self.random = random
        self.shape = tuple(random.choice(LENGTHS) for _ in range(random.randint(1, 3)))

    def item(self, size, advanced):
        pick, low = self.random.choice, self.random.randrange(size)
        if advanced:
            listed = [self.random.randrange(-size, size) for _ in range(3)]
            return pick(["i", "i", "j", "j", str(listed), "found(c)"])
        spans = [":", ":", f"{low}:", f":{low}", f"{low}::2", f"{low}::-1", f"{low}:{low + 1}"]
        return pick([str(low), str(low - size), *spans])

    def key(self):
        count = self.random.randint(1, len(self.shape))
        advanced = self.random.choice([(), (), (0,), (0,), (count - 1,), (0, count - 1)])
        items = [self.item(n, axis in advanced) for axis, n in enumerate(self.shape[:count])]
        if self.random.random() < 0.2:
            items.insert(self.random.randint(0, count), "None")
        return ", ".join(items)

    def statement(self):
        pick, key = self.random.choice, self.key()
        x, y, z = (pick(NAMES) for _ in range(3))
        number = self.random.randint(-3, 3)
        return pick(
            [
                f"{x}[{key}] = {number}",
                f"{x}[{key}] = {y}[{key}] + 1",
                f"{x}[{key}] = {y}[{key}] - {z}[{key}]",
                f"{x}[{key}] {pick('+-*')}= {number}",
                f"{x}[{key}] = {y}[{self.key()}].sum() % 7",
                f"{x}[1:] = {y}[:-1]",
                f"{x}[{y} > {number}] = {number}",
                f"{x} {pick('+-')}= {y}",
                f"{x} *= {pick([-1, 2])}",
                f"{x} -= {y}[::-1]",
                f"{x} += {y}.sum(-1, keepdims=True) % 3",
                f"t = held({x}); assign({x}, {y} + 1); assign({y}, t - {z})",
                f"assign({x}, rolled({y}, {self.random.randint(0, 4)}))",
                f"seen.append(held({x}[{key}]))",
                f"seen.append({x}.sum(0))",
                f"seen.append(held({x}))",
            ]
        )


def step_of(statements, least, **helpers):
    """The statements as a function. `found` is an index that depends on what has been written."""
    helpers["found"] = lambda x: x.reshape(-1).argmax() % least
    lines = ["def step(a, b, c, i, j):", "seen = []", *statements, "return seen"]
    exec("\n    ".join(lines), helpers)
    return helpers["step"]


def check_writes(random, device, report):
    """Writes equal numpy's, eagerly or under `jit`, where a step that raises writes nothing."""
    author, dtype = Author(random), random.choice(["float32", "float32", "float64", "int32"])
    statements = [author.statement() for _ in range(random.randint(1, 6))]
    is_jitted, least = random.random() < 0.8, min(author.shape)
    report(f"{dtype}{list(author.shape)}, jitted: {is_jitted}\n" + "\n".join(statements))
    helpers = {"held": np.array, "assign": np.copyto, "rolled": numpy_rolled_rows}
    plain = step_of(statements, least, **helpers)
    helpers = {"held": lambda x: x.detach(), "assign": lambda x, y: x.assign(y)}
    helpers["rolled"] = rolled_rows
    own = (jn.jit if is_jitted else lambda f: f)(step_of(statements, least, **helpers))
    numbers = np.random.default_rng(random.getrandbits(32))
    arrays = [numbers.integers(-4, 5, author.shape).astype(dtype) for _ in NAMES]
    variables = [jn.Variable(x, False, device=device) for x in arrays]
    with OPTIONS.override(min_donated_bytes=random.choice([0, 0, 64])):
        for call in range(4):
            indices = [np.array(numbers.integers(-least, least, shape)) for shape in ((), 3)]
            is_bad = is_jitted and call in (1, 2) and random.random() < 0.5
            random.choice(indices).flat[-1] += 100 * is_bad
            _check_call(plain, own, arrays, variables, indices, random)


def _check_call(plain, own, arrays, variables, indices, random):
    kept = [(v.detach(), x.copy()) for v, x in zip(variables, arrays, strict=True)]
    kept = [pair for pair in kept if random.random() < 0.2]
    written = [x.copy() for x in arrays]
    try:
        expected = plain(*written, *indices)
    except IndexError:
        expected = None
    try:
        actual = own(*variables, *(jn.tensor(x, device=variables[0].device) for x in indices))
        actual = [x.numpy() for x in actual]
        jn.synchronize()
    except IndexError:
        assert expected is None, "an index that numpy takes was refused"
    else:
        if expected is None:  # nothing depended on the bad index, or numpy's was too early
            written, actual, expected = [v.numpy() for v in variables], [], []
        arrays[:] = written
        for found, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(found, wanted)
    for tensor, wanted in [*zip(variables, arrays, strict=True), *kept]:
        np.testing.assert_array_equal(tensor.numpy(), wanted)
    for variable, array in zip(variables, arrays, strict=True):
        if abs(array).max() > 20:  # so that floats stay exact
            variable.assign(np.fmod(array, 5, out=array))
