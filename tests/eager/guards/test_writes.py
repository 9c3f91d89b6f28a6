"""State that a jitted function changes itself is right on every call, or is refused."""

import collections

import numpy as np
import pytest
from jitted_and_plain import JittedAndPlain

import jitnet as jn

pytestmark = pytest.mark.filterwarnings("ignore:.*traced again")

BACKWARD = "o.zero_grad(); (w * x).sum().backward(); "
SET_RATE = "o.step(); o.param_groups[0]['lr'] = 0.0; return w + 0"

# Each row is the program's state, the body of `f(x)`, and the most traces that six calls take.
PROGRAMS = {
    "tensor in an attribute": ("s = Box(h=tensor(0, 0))", "s.h = s.h + x; return s.h", 1),
    "tensor in a global": ("h = tensor(0, 0)", "global h; h = h * 2 + x; return h", 1),
    "pair of tensors": (
        "s = Box(h=(tensor(0, 0), tensor(1, 1)))",
        "a, b = s.h; s.h = b, a + x; return a",
        1,
    ),
    "comprehension appended": (
        "log = []",
        "log.append([x * n for n in (1, 2, 3) if n > 1]); return x",
        1,
    ),
    "comprehension that changes the list": (
        "log = [tensor(1, 2)]",
        "log.append([log.pop() + x for _ in 'a'][0]); return log[0]",
        6,
    ),
    "sum from zero": ("s = Box(total=0)", "s.total += x.sum(); return s.total", 2),
    "built at first use": (
        "s = Box(t=None)",
        "s.t = x * 3 if s.t is None else s.t; return x + s.t",
        2,
    ),
    "cached property": (
        "class C:\n @functools.cached_property\n def t(self): return tensor(1, 1) * 3\ns = C()",
        "return x * s.t",
        2,
    ),
    "window": (
        "w = [tensor(0, 0), tensor(1, 1)]",
        "w.append(w[-1] + x); w.pop(0); return sum(w)",
        1,
    ),
    "growing list": ("w = []", "w.append(x); return jn.stack(w).sum(0)", 6),
    "toggle": ("s = Box(on=False)", "s.on = not s.on; return x * s.on", 2),
    "swap": ("s = Box(a=[1.0], b=[2.0])", "s.a, s.b = s.b, s.a; return x * s.a[0]", 2),
    "step count": ("s = Box(t=0)", "s.t += 1; return x * s.t", 6),
    "count read first": ("s = Box(t=0)", "y = x * s.t; s.t += 1; return y", 6),
    "count that decides": ("s = Box(t=0)", "s.t += 1; return x if s.t < 3 else -x", 6),
    "count in a dict": ("d = {}", "d['t'] = d.get('t', 0) + 1; return x * d['t']", 6),
    "count in a class": ("class C: t = 0", "C.t += 1; return x * C().t", 6),
    "count by setattr": ("s = Box(t=0)", "setattr(s, 't', s.t + 1); return x * s.t", 6),
    "count of an unknown owner": ("s = [Box(t=0)]", "max(s, key=id).t += 1; return x * s[0].t", 6),
    "decay": ("s = Box(k=1.0)", "s.k *= 0.5; return x * s.k", 6),
    "deleted": (
        "s = Box(k=2.0)",
        "k = getattr(s, 'k', 0); delattr(s, 'k') if k else setattr(s, 'k', 2.0); return x * k",
        2,
    ),
    "set and restored": (
        "s = Box(k=1.0)",
        "old, s.k = s.k, 5.0; y = x * s.k; s.k = old; return y * s.k",
        1,
    ),
    "array": ("a = np.zeros(2, 'f4')", "y = x * a; a[:] += 1; return y + x * a", 6),
    "own array": ("", "a = np.zeros(2, 'f4'); y = x * a; a += 1; return y + x * a", 1),
    "iterator": ("it = itertools.count()", "return x * next(it)", 6),
    "generator": ("it = (k * k for k in range(9))", "return x * next(it)", 6),
    "numpy's generator": ("rng = np.random.default_rng(0)", "return x * rng.random()", 6),
    "before a graph break": ("s = Box(h=tensor(0, 0))", "s.h = s.h + x; return s.h[x > 1]", 2),
    "own Variable": (
        "",
        "v = jn.Variable(np.ones(2, 'f4'), False, device='reference'); v.assign(v + x); return v",
        6,
    ),
    "learning rate": (
        "w = jn.Variable(tensor(0, 0)); o = jn.optim.SGD([w], lr=1.0)",
        BACKWARD + "o.step(); o.param_groups[0]['lr'] *= 0.5; return w + 0",
        6,
    ),
    "rate set before the step": (
        "w = jn.Variable(tensor(0, 0)); o = jn.optim.SGD([w], lr=1.0); g = o.param_groups[0]",
        BACKWARD + "g['lr'] = 0.5; o.step(); g['lr'] = 2.0; o.step(); return w + 0",
        1,
    ),
    "own optimizer": (
        "w = jn.Variable(tensor(0, 0))",
        "o = jn.optim.SGD([w], 1.0, 0.5); " + BACKWARD + "o.step(); return w + 0",
        6,
    ),
    "own optimizer of a subclass": (
        "w = jn.Variable(tensor(1, 1))",
        "o = jn.optim.AdamW([w], 0.5); " + BACKWARD + SET_RATE,
        6,
    ),
    "own optimizer beside a closure with its names": (
        "w = jn.Variable(tensor(1, 1)); g = (lambda name: lambda: name)('lr')",
        "g(); o = jn.optim.SGD([w], 0.5); " + BACKWARD + SET_RATE,
        1,
    ),
    "own closure beside its twin": (
        "def make(k):\n def swap(new):\n  nonlocal k; old, k = k, new; return old\n return swap\n"
        "g = make(1.0)",
        "k = g(1.0); return x * k * make(1.0)(5.0) * g(k + 1)",
        6,
    ),
    "Variable of a result": (
        "",
        "v = jn.Variable(x * 2); (v * v).sum().backward(); return v.grad",
        6,
    ),
    "Variable of another": (
        "w = jn.Variable(tensor(1, 1), False)",
        "w.assign(w + 1); return x * jn.Variable(w, False)",
        6,
    ),
    "Variable made at first use": (
        "s = Box(m=None)",
        "s.m = jn.Variable(x / 2, False, 'int8') if s.m is None else s.m; s.m += 1; return s.m * x",
        2,
    ),
    "counter": ("s = Box(calls=0, k=2.0)", "s.calls += 1; return x * s.k", 1),
    "counter spelled out": ("s = Box(calls=0)", "s.calls = s.calls + len(x); return x", 1),
    "printed counter": ("n = 0", "global n; n += 1; print(f'trace {n}', n); return x", 1),
    "counter in a dict": ("d = collections.Counter()", "d['f'] += 1; return x", 1),
    "counter in a defaultdict": ("d = collections.defaultdict(int)", "d['f'] += 1; return x", 1),
    "counter of a module": (
        "m = nn.Sequential(nn.ReLU()); m.n = 0",
        "m.n += 1; m.zero_grad(); return m(x)",
        1,
    ),
    "counting iterator": ("it = itertools.count()", "next(it); return x", 1),
    "log": ("log = []", "log.append((x.shape, len(x))); return x", 1),
}


@pytest.mark.parametrize(("state", "body", "most"), PROGRAMS.values(), ids=PROGRAMS)
def test_each_call_gives_what_the_plain_one_does(state, body, most):
    program = JittedAndPlain(f"{state}\ndef f(x):\n {body}")
    assert sum(program.check()[1] for _ in range(6)) <= most


DEFAULT = "collections.defaultdict"
CACHED = "@functools.lru_cache({})\ndef g(k): return {{}}\nd = g(k=1)"

# Each row makes a container `d`, and has a statement that changes it without assigning to it.
CONTAINERS = {
    "defaultdict": (f"d = {DEFAULT}(dict)", "d['a']['m'] = x * 2"),
    "defaultdict that is only read": (f"d = {DEFAULT}(lambda: tensor(1) * 2)", "d['a']"),
    "nested": (f"d = {DEFAULT}(lambda: {DEFAULT}(list))", "d['a']['b'].append(x); d['a'][len(x)]"),
    "deques": (f"d = {DEFAULT}(lambda: collections.deque(maxlen=2))", "d['a'].append(x.sum())"),
    "behind a ChainMap": (f"d = {DEFAULT}(dict); c = collections.ChainMap(d)", "c['a']['m'] = x"),
    "own __missing__": (
        "class D(dict):\n def __missing__(self, k): return self.setdefault(k, {})\nd = D()",
        "d['a']['m'] = x * 2",
    ),
    "setdefault": ("d = {}", "d.setdefault('a', collections.OrderedDict())['m'] = x * 2"),
    "Counter": ("d = collections.Counter()", "d.update({'a': x.sum()})"),
    "move_to_end": ("d = collections.OrderedDict(a=1, b=1, c=1)", "d.move_to_end(next(iter(d)))"),
    "rotate": ("d = collections.deque([1, 2, 3])", "d.rotate()"),
    "deque in a log": ("d = []", "d.append(collections.deque([x * 2]))"),
    "through super()": (
        "class D(list):\n def push(self, v): super().append(v)\nd = D()",
        "d.push(x * 2)",
    ),
    "own __setitem__": (
        "class D(dict):\n def __setitem__(self, k, v): super().__setitem__(k, v * 2)\nd = D(b=1)",
        "d.update(c=x); d['a'] = x",
    ),
    "one list twice": ("d = {}", "d.setdefault('a', d.setdefault('b', [])).append(x)"),
    "cached_property": (
        "class C:\n @functools.cached_property\n"
        " def t(self): return collections.OrderedDict(k=tensor(1) * 3)\nc = C(); d = vars(c)",
        "c.t",
    ),
    "result of a cache": (CACHED.format(None), "g(k=1)['m'] = x * 2"),
    "result of an LRU cache": (CACHED.format(4), "g(k=1)['m'] = x * 2"),
}


def listed(x):
    if isinstance(x, dict):
        return type(x).__name__, [(key, listed(item)) for key, item in x.items()]
    if isinstance(x, list | collections.deque):
        return type(x).__name__, [*map(listed, x)]
    return x.tolist() if isinstance(x, jn.Tensor) else x


@pytest.mark.parametrize(("state", "statement"), CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_ends_as_the_plain_call_leaves_it(state, statement):
    program = JittedAndPlain(f"{state}\ndef f(x): {statement}; return x")
    for length, change in (2, ""), (2, ""), (3, ""), (3, "if 'a' in d: d.pop('a')"):
        program.run(change)
        program.check(length)
        assert listed(program.jitted["d"]) == listed(program.plain["d"])


def test_a_new_default_factory_is_followed():
    program = JittedAndPlain(f"d = {DEFAULT}(float)\ndef f(x): return x + d['a']")
    program.check()
    program.run("d.clear(); d.default_factory = lambda: 5.0")
    assert program.check()[0].tolist() == [6, 7]


@pytest.mark.parametrize(
    "value",
    [
        "x * g(2)",
        "x * g(k=2)",
        "x * g(*[x.ndim])",
        "x * g(x.shape[0] % 2)",
        "x * ramp(x.shape[0]).sum()",
        "x * holder.g(2)",
        "(x * g(x.ndim))[x > 1]",
        "g(x)",
        "Holder(scale=x).g(2)",
    ],
)
def test_a_cached_function_keeps_no_traced_tensor(value):
    program = JittedAndPlain(f"""
        @functools.cache
        def g(k): return tensor(3) * k
        ramp = functools.cache(lambda n: jn.arange(n, device="reference").reshape(n, 1) / n)
        class Holder(Box):
            @functools.lru_cache(4)
            def g(self, k): return self.scale * k
        holder = Holder(scale=tensor(3))
        def f(x): return {value}
    """)
    for length in 2, 3, 4:
        program.check(length)
    x = jn.ones(2, device="reference")
    assert program.jitted["f"](x).tolist() == program.plain["f"](x).tolist()


def test_a_layer_can_be_made_at_first_use():
    def results(wrap):
        layers = collections.defaultdict(lambda: jn.nn.Linear(2, 3))
        f = wrap(lambda x: layers["head"](x))
        jn.seed(0)
        return [f(jn.ones(2)).numpy() for _ in range(2)] + [layers["head"].weight.numpy()[:, 0]]

    np.testing.assert_allclose(results(jn.jit), results(lambda f: f), rtol=1e-5)


def test_a_variable_made_by_each_call_is_warned_of():
    program = JittedAndPlain("def f(x): return jn.Variable(x * 2) + 1")
    with pytest.warns(RuntimeWarning, match="a Variable that it makes"):
        for _ in range(9):
            program.check()


@pytest.mark.parametrize(
    ("container", "traces"), [("[]", 1), ("collections.deque(maxlen=2)", 4)], ids=["list", "deque"]
)
def test_tensors_are_appended_by_each_call(container, traces):
    namespace = {"collections": collections}
    exec(f"log = {container}\ndef f(x): log.append({{'loss': x.sum()}}); return x", namespace)
    f, before = jn.jit(namespace["f"]), jn.stats().traces
    for step in range(6):
        f(jn.full((2,), float(step), device="reference"))
    assert jn.stats().traces - before <= traces + 2  # for `full` and `sum`
    losses = [entry["loss"].item() for entry in namespace["log"]]
    assert losses == [0, 2, 4, 6, 8, 10][-len(losses) :]
    assert len(losses) == (6 if container == "[]" else 2)


def test_an_assignment_is_made_by_each_call():
    program = JittedAndPlain(
        "s = Box()\ndef f(x): s.mode, s.last, s.rows = 'on', x * 2, x.shape[0]; return x"
    )
    for length in 2, 3, 4:
        program.run("s.mode = 'off'")
        program.check(length)
        state = program.jitted["s"]
        assert (state.mode, state.rows, type(state.rows)) == ("on", length, int)
        assert state.last.tolist() == program.plain["s"].last.tolist()


def test_a_call_that_raises_or_is_only_explained_assigns_nothing():
    program = JittedAndPlain("s = Box(h=tensor(1, 1))\ndef f(x): s.h = s.h * 2; return s.h + x")
    with pytest.raises(jn.ShapeError):
        program.fast(np.ones(3, "f4"))
    jn.explain(program.fast, np.ones(2, "f4"))
    assert program.jitted["s"].h.tolist() == [1, 1]


def test_dropout_takes_the_probability_that_the_function_has_set():
    drop = jn.nn.Dropout()

    @jn.jit
    def shares(x):
        drop.p = 0.1
        weak = drop(x)
        drop.p = 0.9
        return (weak == 0).mean(), (drop(x) == 0).mean()

    for _ in range(2):
        found = shares(jn.ones(4000, device="reference"))
        np.testing.assert_allclose([x.item() for x in found], [0.1, 0.9], atol=0.04)


@pytest.mark.parametrize(
    ("update", "use"), [("s.n += 1", "s.n"), ("s.log.append(1)", "len(s.log)")]
)
def test_computing_with_the_counter_of_another_function_is_refused(update, use):
    program = JittedAndPlain(
        f"s = Box(n=0, log=[])\ndef f(x): {update}; return x\ndef g(x): return x * {use}"
    )
    program.check()
    with pytest.raises(jn.TraceError, match="Variable"):
        jn.jit(program.jitted["g"])(np.ones(2))


def test_an_iterator_before_a_graph_break_is_refused():
    program = JittedAndPlain("it = itertools.count()\ndef f(x): return (x * next(it))[x > 1]")
    with pytest.raises(jn.TraceError, match="`it` gives something new"):
        program.check()


def test_a_tensor_kept_in_an_object_of_the_trace_is_refused_with_advice():
    program = JittedAndPlain(
        "s = Box(h=tensor(0, 0))\ndef f(x): global s; s = Box(h=s.h + x); return s.h"
    )
    program.check()
    with pytest.raises(jn.TraceError, match="Variable"):
        program.check()


def variable(*values):
    return jn.Variable(np.float32(values), device="reference")


def test_gradients_flow_through_a_function_that_writes_other_variables():
    w, average = variable(1, 1), variable(0, 0)

    @jn.jit
    def forward(x):
        w.grad = None
        average.assign(average + x)
        return (w * x).sum()

    (forward(np.float32([2, 3])) + w.sum()).backward()
    assert (w.grad.tolist(), average.tolist()) == ([3, 4], [2, 3])


def test_a_gradient_through_a_variable_that_the_function_assigns_is_refused():
    w = variable(5, 1)

    @jn.jit
    def forward(x):
        w.assign(w.clip(-2, 2))
        return (w * x).sum()

    with pytest.raises(jn.GradientError, match="also assigns"):
        (forward(np.float32([2, 3])) + w.sum()).backward()


def test_gradients_flow_through_state_from_one_call_to_the_next():
    program = JittedAndPlain(
        "w = jn.Variable(tensor(2, 3)); s = Box(h=tensor(1, 1))\n"
        "def f(x): s.h = s.h * w + x; return x"
    )
    for _ in range(3):
        program.check()
    program.run("s.h.sum().backward()")
    assert program.jitted["w"].grad.tolist() == program.plain["w"].grad.tolist() == [17, 41]
