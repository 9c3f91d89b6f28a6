"""A jitted function follows every change to the Python state that it reads, and no other."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from devices import counted
from jitted_and_plain import JittedAndPlain

import jitnet as jn
import jitnet.lang as jl

CONFIG = "config = Box(scale=2.0, other=0)\n"
TABLE = "table = {'a': 2.0, 'b': [1.0, 5.0], 'other': 0}\n"
ARRAY = "table = np.full((40, 2), 2, np.float32)\n"
SCALER = """
class Scaler:
    gain = 2.0
    def __call__(self, x): return x * self.gain
    def apply(self, x): return x * self.gain
    @property
    def doubled(self): return 2 * self.gain
    @staticmethod
    def fixed(): return 2.0
    @classmethod
    def shared(cls): return cls.gain
class Child(Scaler):
    def apply(self, x): return super().apply(x) + 1
scaler, child = Scaler(), Child()
"""
FACTORY = """
def make(k):
    def put(value):
        nonlocal k
        k = value
    return (lambda x: x * k), put
times, put = make(2.0)
"""
NET = """
class Net(nn.Module):
    def __init__(self):
        self.shift, self.epoch, self.head = 1.0, 0, None
        self.body = nn.Sequential(nn.LeakyReLU(0.5), nn.Identity())
        self.unused = nn.LeakyReLU(0.25)
    def forward(self, x):
        y = self.body(-x) + self.shift * self.unused.negative_slope + self.training
        return self.head(y) if self.head else y
net = Net()
"""

# Each row is the program's state, the value of `f(x)`, and a change that alters that value.
CHANGES = [
    (CONFIG, "x * config.scale", "config.scale = 3.0"),
    (CONFIG, "x * config.scale", "config = Box(scale=3.0)"),
    (CONFIG, "x * getattr(config, 'scale')", "config.scale = 3.0"),
    (CONFIG, "x * getattr(config, 'sca' + 'LE'.lower())", "config.scale = 3.0"),
    (CONFIG, "x * getattr(config, 'new', 1.0)", "config.new = 3.0"),
    (CONFIG, "x * getattr(config or None, x.ndim and 'scale')", "config.scale = 3.0"),
    (CONFIG, "x + hasattr(config, 'new')", "config.new = 3.0"),
    (CONFIG, "x * vars(config)['scale']", "config.scale = 3.0"),
    (CONFIG, "x * sum(config.__dict__.values())", "config.scale = 3.0"),
    (CONFIG, "x * operator.attrgetter('scale')(config)", "config.scale = 3.0"),
    (CONFIG, "x * float('{0.scale}'.format(config))", "config.scale = 3.0"),
    (CONFIG, "x * copy.copy(config).scale", "config.scale = 3.0"),
    (CONFIG, "x * copy.deepcopy(config).scale", "config.scale = 3.0"),
    (CONFIG, "x * max([config], key=id).scale", "config.scale = 3.0"),
    (CONFIG, "x * json.loads(json.dumps(config, default=vars))['scale']", "config.scale = 3.0"),
    (CONFIG, "x * object.__getattribute__(config, 'scale')", "config.scale = 3.0"),
    (
        CONFIG + "import pickle",
        "x * pickle.loads(pickle.dumps(vars(config)))['scale']",
        "config.scale = 3.0",
    ),
    (CONFIG, "x * globals()['config'].scale", "config.scale = 3.0"),
    (CONFIG, "x * eval('config.scale')", "config.scale = 3.0"),
    (CONFIG + "link = weakref.ref(config)", "x * link().scale", "config.scale = 3.0"),
    (CONFIG + "get = functools.cache(lambda: config)", "x * get().scale", "config.scale = 3.0"),
    ("get = functools.cache(lambda k: Box(s=2)); get(k=1)", "x * get(k=1).s", "get(k=1).s = 3"),
    (
        CONFIG + "for _ in range(30): config = Box(inner=config)",
        f"x * config{'.inner' * 30}.scale",
        f"config{'.inner' * 30}.scale = 3.0",
    ),
    ("k = 0.0", "x / k", "k = -0.0"),
    ("k = 1", "x + (k is True)", "k = True"),
    ("", "x * abs(-2)", "abs = lambda k: 3"),
    (TABLE, "x * table['a']", "table['a'] = 3.0"),
    (TABLE, "x * table['b'][-1]", "table['b'].append(7.0)"),
    (TABLE, "x * table.get('new', 1.0)", "table['new'] = 3.0"),
    (TABLE, "x + ('new' in table)", "table['new'] = 3.0"),
    (TABLE, "x * len(table)", "table['new'] = 3.0"),
    (TABLE, "x * sum(table['b'])", "table['b'][0] = 3.0"),
    (TABLE, "x * len(json.dumps(table))", "table['b'][0] = 3.125"),
    (TABLE, "x * (lambda a, **others: a)(**table)", "table['a'] = 3.0"),
    (TABLE, "x * dict(table)['b'][0]", "table['b'][0] = 3.0"),
    (TABLE, "x * table['b'][:1][0]", "table['b'][0] = 3.0"),
    (TABLE, "x * [v for k, v in table.items() if k == 'b'][0][0]", "table['b'][0] = 3.0"),
    ("rows = [[1.0, 2.0], [3.0, 4.0]]", "x * sum([a * b for a, b in rows])", "rows[1][1] = 5.0"),
    ("rows = [[1.0, 2.0]]", "x * sum(b for _, (a, b) in enumerate(rows))", "rows[0][1] = 5.0"),
    ("rows = [{'k': 1.0}]", "x * sum([row['k'] for row in rows])", "rows[0]['k'] = 5.0"),
    ("rows = [np.float32([1, 2])]", "x * sum([a * b for a, b in rows])", "rows[0][1] = 5.0"),
    ("items = list(range(500))", "x * max(items)", "items[250] = 999"),
    ("items = {1, 2}", "x + (3 in items)", "items.add(3)"),
    ("items = collections.deque([2.0])", "x * items[0]", "items.appendleft(3.0)"),
    ("items = bytearray(b'a')", "x * items[0]", "items[0] = 3"),
    ("table = collections.UserDict(a=2.0)", "x * table['a']", "table['a'] = 3.0"),
    ("table = collections.defaultdict(float)", "x + table['a']", "table['a'] = 3.0"),
    ("table = collections.ChainMap({}, {'a': 2.0})", "x * table['a']", "table['a'] = 3.0"),
    ("class D(dict): __getattr__ = dict.__getitem__\nd = D(a=2.0)", "x * d.a", "d['a'] = 3.0"),
    (
        "class D(dict):\n def __getitem__(self, k): return super().__getitem__(k)\nd = D(a=2.0)",
        "x * d['a']",
        "d['a'] = 3.0",
    ),
    ("d = {'a': 2.0}; view = types.MappingProxyType(d)", "x * view['a']", "d['a'] = 3.0"),
    ("d = {'a': 2.0}; view = d.values()", "x * sum(view)", "d['a'] = 3.0"),
    ("class S: __slots__ = ('k',)\ns = S(); s.k = 2.0", "x * s.k", "s.k = 3.0"),
    ("P = collections.namedtuple('P', 'k'); p = P(2.0)", "x * p.k", "p = P(3.0)"),
    (
        "C = dataclasses.make_dataclass('C', ['k']); c = C(2.0)",
        "x * dataclasses.asdict(c)['k']",
        "c.k = 3.0",
    ),
    ("Mode = enum.Enum('Mode', 'A B'); mode = Mode.A", "x * mode.value", "mode = Mode.B"),
    ("a = []; b = []", "x + (a is b)", "b = a"),
    ("a = b = []", "x + (a is b)", "b = []"),
    ("local = threading.local(); local.k = 2.0", "x * local.k", "local.k = 3.0"),
    ("v = contextvars.ContextVar('v', default=2.0)", "x * v.get()", "v.set(3.0)"),
    ("m = types.ModuleType('m'); m.k = 2.0", "x * m.k", "m.k = 3.0"),
    (SCALER, "scaler(x)", "Scaler.gain = 3.0"),
    (SCALER, "scaler(x)", "scaler.gain = 3.0"),
    (SCALER, "child(x)", "Child.gain = 3.0"),
    (SCALER, "Scaler()(x)", "Scaler.gain = 3.0"),
    (SCALER, "x * Scaler().gain", "Scaler.gain = 3.0"),
    (SCALER, "x * type(scaler).gain", "Scaler.gain = 3.0"),
    (SCALER, "x * scaler.doubled", "scaler.gain = 3.0"),
    (SCALER, "x * scaler.doubled", "Scaler.doubled = 1.0"),
    (SCALER, "x * scaler.shared()", "Scaler.gain = 3.0"),
    (SCALER, "x * Scaler.fixed()", "Scaler.fixed = staticmethod(lambda: 3.0)"),
    (SCALER, "scaler.apply(x)", "scaler.apply = lambda x: -x"),
    (SCALER, "scaler.apply(x)", "Scaler.apply = lambda self, x: -x"),
    (SCALER, "scaler.apply(x)", "Scaler.apply.__code__ = (lambda self, x: -x).__code__"),
    (SCALER, "scaler.apply(x)", "scaler.__class__ = Child"),
    (SCALER, "child.apply(x)", "Scaler.apply = lambda self, x: -x"),
    (SCALER, "scaler(x)", "Scaler.__call__ = lambda self, x: -x"),
    (SCALER, "child(x)", "Child.__call__ = lambda self, x: -x"),
    (SCALER + "g = functools.partial(Scaler.apply, scaler)", "g(x)", "scaler.gain = 3.0"),
    (SCALER + "g = jn.grad(lambda x: scaler(x).sum())", "g(x)", "scaler.gain = 3.0"),
    (SCALER + "g = jn.op(scaler.apply)", "g(x)", "scaler.gain = 3.0"),
    (FACTORY, "times(x)", "put(3.0)"),
    (FACTORY, "times(x)", "times, _ = make(3.0)"),
    (FACTORY + "other, put = make(2.0)", "times(x) + other(x)", "put(3.0)"),
    (
        FACTORY + "g = functools.singledispatch(abs); g.register(jn.Tensor, times); del times",
        "g(x)",
        "put(3.0)",
    ),
    ("def g(x, k=2.0): return x * k", "g(x)", "g.__defaults__ = (3.0,)"),
    ("def g(x, *, k=[2.0]): return x * k[0]", "g(x)", "g.__kwdefaults__['k'][0] = 3.0"),
    ("k = 2.0\ndef g():\n yield k", "x * next(g())", "k = 3.0"),
    ("activation = jn.relu", "activation(x)", "activation = jn.tanh"),
    (NET, "net(x)", "net.shift = 3.0"),
    (NET, "net(x)", "net.unused.negative_slope = 3.0"),
    (NET, "net(x)", "net.body[0].negative_slope = 3.0"),
    (NET, "net(x)", "net.body.append(nn.Tanh())"),
    (NET, "net(x)", "net.body[1] = nn.Tanh()"),
    (NET, "net(x)", "net.head = nn.Tanh()"),
    (NET, "net(x)", "net.eval()"),
    (NET, "net(x)", "net.forward = jn.tanh"),
    (NET, "x * len(net.modules())", "net.epoch = nn.Tanh()"),
    (ARRAY, "x * table[3, 1]", "table[3] = 3"),
    (ARRAY, "x * table.sum()", "table[39, 1] = 3"),
    (ARRAY, "x * (table * 2)[5]", "table[5, 1] = 3"),
    (ARRAY, "x * table[[4, 5], 1]", "table[5, 1] = 3"),
    (ARRAY, "x * np.flip(table)[0]", "table[39, 1] = 3"),
    (ARRAY, "x * jn.tensor(table, device='reference')[7]", "table[7, 1] = 3"),
    (ARRAY, "x * len(table)", "table = table[1:]"),
    ("w = tensor(2, 2)", "x * w.tolist()[0]", "w = w + 1"),
    ("w = tensor(2, 2)", "x * w.shape[0]", "w = tensor(1, 1, 1)"),
]

# These need no second trace: what changes is an operand.
OPERANDS = [
    ("w = tensor(2, 2)", "x * w", "w = w + 1"),
    ("w = tensor(2, 2); v = tensor(1, 1)", "x * w + v", "w = w + 1"),
    ("h = (tensor(2, 2), tensor(1, 1))", "x * h[0] + h[1]", "h = (h[0] + 1, h[0])"),
    ("box = Box(w=tensor(2, 2))", "x * box.w", "box.w = box.w + 1"),
    (
        "box = types.SimpleNamespace(w=tensor(2, 2))",
        "x * box.w",
        "box = types.SimpleNamespace(w=box.w + 1)",
    ),
    ("ws = [tensor(2, 2)]", "jn.stack([x, *ws])", "ws = [ws[0] + 1]"),
    ("z = jn.complex(tensor(2, 2), tensor(1, 1))", "(x * z).real", "z = z + 1"),
    (ARRAY, "x * table", "table += 1"),
    (ARRAY, "jn.relu(x) * table", "table = table + 1"),
    (ARRAY, "x * table[:3]", "table += 1"),
    (ARRAY, "x * table[2, :]", "table = table + 1"),
    (ARRAY + "d, i = {'w0': table}, 0", "x * d[f'w{i}'] * d['w' + str(i)]", "table += 1"),
    (ARRAY, "x @ table.T", "table += 1"),
    (ARRAY, "x * table.reshape(-1, 2)", "table += 1"),
    (ARRAY, "jn.concatenate([table, x[None]])", "table += 1"),
    (ARRAY + "net = nn.Sequential(nn.Identity())", "x * net(table)", "table += 1"),
    (
        ARRAY + "g = jn.op(lambda x: jl.compute((2,), lambda i: x[i] * jl.load(table, (0, i))))",
        "g(x)",
        "table += 1",
    ),
]

UNRELATED = [
    (CONFIG, "x * config.scale", "config.other += 1"),
    (CONFIG, "x * getattr(config, 'scale', 1)", "config.other += 1"),
    (CONFIG, "x * getattr(config, f'sc{\"al\"}' + 'e')", "config.other += 1"),
    (CONFIG + "def g(c): return c.scale", "x * g(config)", "config.other += 1"),
    (CONFIG, "x * config.scale", "config.scale = float('2.0')"),
    (CONFIG, "(print(config.other, end=''), x)[1]", "config.other += 1"),
    (
        CONFIG + "log = logging.getLogger('a')",
        "(log.debug(f'{config.other}'), x)[1]",
        "config.other += 1",
    ),
    (TABLE, "x * table['a'] * table.get('b')[0]", "table['other'] += 1"),
    (TABLE + "def g(t): return t['a']", "x * g(table)", "table['other'] += 1"),
    (TABLE, "x * table['a']", "table = dict(table)"),
    ("items = [1.0]", "x * items[0]", "items.append(2.0)"),
    (FACTORY, "times(x)", "times, _ = make(2.0)"),
    (NET, "net(x) * len(net.modules())", "net.epoch += 1"),
    (ARRAY, "x * table[3, 1] * table.shape[0]", "table[4] += 1"),
]


def program_of(state, value):
    program = JittedAndPlain(f"{state}\ndef f(x): return {value}")
    return program, program.check()[0]


def names(rows):
    return [f"{value[:40]} after {change[:30]}" for _, value, change in rows]


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(("state", "value", "change"), CHANGES, ids=names(CHANGES))
def test_a_change_is_followed(state, value, change):
    program, before = program_of(state, value)
    program.check()
    assert program.check()[1] == 0
    program.run(change)
    assert not np.array_equal(program.check()[0], before)


@pytest.mark.parametrize(("state", "value", "change"), OPERANDS, ids=names(OPERANDS))
def test_a_captured_tensor_or_array_changes_at_no_trace(state, value, change):
    program, before = program_of(state, value)
    for _ in range(3):
        program.run(change)
        after, traces = program.check()
        assert traces == 0 and not np.array_equal(after, before)


@pytest.mark.parametrize(("state", "value", "change"), UNRELATED, ids=names(UNRELATED))
def test_what_was_not_read_changes_at_no_trace(state, value, change):
    program, _ = program_of(state, value)
    program.run(change)
    assert program.check()[1] == 0


def test_statements_that_read_state_are_followed(monkeypatch):
    settings = type(sys)("settings_for_a_test")
    settings.a = settings.b = 1.0
    monkeypatch.setenv("SCALE_FOR_A_TEST", "1")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    program = JittedAndPlain("""
        box, c, d = Box(k=1.0), 1.0, {"k": 1.0}
        @contextlib.contextmanager
        def scaled():
            yield c
        def f(x):
            import settings_for_a_test
            from settings_for_a_test import b
            match box, d:
                case Box(k=k), {"k": m}:
                    pass
            try:
                x = x + box.optional
            except AttributeError:
                pass
            with scaled() as factor:
                x = x * float(os.getenv("SCALE_FOR_A_TEST"))
                return x * settings_for_a_test.a * b * k * m * factor
    """)
    seen = {program.check()[0][0]}
    changes = "box.k = 2.0", "c = 3.0", "d['k'] = 2.0", "box.optional = 1.0"
    for change in (*changes, "s.a = 5.0", "s.b = 7.0", "os.environ['SCALE_FOR_A_TEST'] = '11'"):
        program.run(f"import settings_for_a_test as s; {change}")
        seen.add(program.check()[0][0])
    assert len(seen) == 8


def placed(*values):
    return jn.tensor(np.float32(values), device="reference")


def test_a_captured_tensor_may_be_shared_after_it_was_traced():
    w = jn.ones(2)
    f = jn.jit(lambda x: x * w)
    f(jn.ones(2))
    np.from_dlpack(w)[:] = 5
    assert f(jn.ones(2)).tolist() == [5, 5]


def test_a_step_uses_the_optimizer_that_its_name_has_now():
    w = jn.Variable(placed(1))

    @jn.jit
    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    for rate in 0.5, 0.25, 0.125:
        optimizer = jn.optim.SGD([w], lr=rate)
        step()
    assert w.item() == 0.125


def test_a_function_and_its_gradient_are_different_statics():
    def energy(x):
        return (x * x * x).sum()

    apply = jn.jit(lambda f, x: f(x))
    with counted() as cost:
        for _ in range(2):
            assert apply(energy, placed(1, 2)).tolist() == 9
            assert apply(jn.grad(energy), placed(1, 2)).tolist() == [3, 12]
    assert cost.traces == 2


def test_rebound_tensors_and_modules_are_not_kept_alive():
    state, layer = placed(0), jn.nn.Linear(1, 1).to("reference")
    f, old = jn.jit(lambda x: layer(x * state)), []
    for _ in range(3):
        f(placed(1))
        old += [weakref.ref(state), weakref.ref(layer.weight)]
        state, layer = placed(1), jn.nn.Linear(1, 1).to("reference")
    f(placed(1))
    gc.collect()
    assert [reference() for reference in old] == [None] * 6


def test_a_captured_tensor_is_a_constant_until_it_is_rebound():
    w, v = jn.ones((4, 4)), jn.ones((4, 4))
    f = jn.jit(lambda x: x @ w + v)

    def roles():
        return sorted(
            x.role for kernel in jn.explain(f, np.ones((4, 4), "f4")) for x in kernel.reads
        )

    assert roles().count("input") == 1
    v = jn.zeros((4, 4))
    assert roles().count("input") == 2


def test_the_weights_of_a_module_that_was_an_argument_are_not_kept_alive():
    apply, layers = jn.jit(lambda layer, x: layer(x)), [jn.nn.Linear(1, 1) for _ in range(2)]
    jn.explain(apply, layers[0], jn.ones(1))
    weight = weakref.ref(layers.pop(0).weight)
    gc.collect()
    jn.explain(apply, layers[0], jn.ones(1))
    gc.collect()
    assert weight() is None


class Scaled(jn.nn.Module):
    def __init__(self):
        self.weight = jn.Variable(placed(1))
        self.fast = jn.jit(self.forward)

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_has_a_jitted_method_of_its_own(copied):
    net = Scaled()
    assert net.fast(placed(1)).item() == 1
    other = copied(net)
    other.weight.assign(placed(5))
    assert (other.fast(placed(1)).item(), net.fast(placed(1)).item()) == (5, 1)


def test_a_hand_written_gradient_follows_what_it_alone_reads():
    class Settings:
        slope = 2.0

    op, settings, bias = jn.op(lambda x, settings: jl.floor(x)), Settings(), placed(0)
    op.gradient(lambda grad, out, x, settings: grad * settings.slope + jl.as_value(bias))
    slope = jn.grad(lambda x: op(x, settings).sum())
    for settings.slope, shift in (2.0, 0), (3.0, 0), (3.0, 1):
        bias = placed(shift)
        assert slope(placed(1)).item() == jn.jit(slope)(placed(1)).item() == settings.slope + shift


def test_the_warning_names_the_state_that_keeps_changing():
    program = JittedAndPlain(CONFIG + "def f(x): return x * config.scale")
    with pytest.warns(RuntimeWarning, match=r"`config\.scale` changed"):
        for _ in range(9):
            program.run("config.scale += 1")
            program.check()


def test_a_debugger_still_sees_the_lines_of_a_traced_function():
    def double(x):
        return x * 2

    lines, previous = [], sys.gettrace()

    def debugger(frame, event, arg):
        if frame.f_code is double.__code__ and event == "line":
            lines.append(frame.f_lineno)
        return debugger

    sys.settrace(debugger)
    try:
        jn.explain(double, placed(1))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)
    assert lines == [double.__code__.co_firstlineno + 1]
