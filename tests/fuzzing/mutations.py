"""Damaged copies of the tests' own model files. Each must give a result or a `JitnetError`."""

import contextlib
import functools
import json
import resource
import signal
import tempfile
from pathlib import Path

import numpy as np
import onnx
from conformance.cases import node_cases
from conformance.samples import SAMPLES
from graph import test_cases
from graph.execution import test_control
from graph.io import test_ppljs

import jitnet as jn

MOST_BYTES, MOST_SECONDS = 1 << 30, 20
INTEGERS = (0, 1, -1, 2, 3, 7, -2, 64, 1 << 16, 2**31 - 1, -(2**31), 1 << 40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e30, float("inf"), float("nan"))
TEXTS = ("", "x", "../x", "a\0b", "'\"\n", "é" * 300, "{0}%s", "If", "Loop", "Constant", "Gather")
JSON_VALUES = (*INTEGERS, *FLOATS, *TEXTS, None, True, [], {}, [[1]], [0], [-1, 2], 10**400)


@functools.cache
def onnx_originals():
    """Models with feeds that suit them: the recorded cases, control flow, and rarer nodes."""
    found = [(m, test_control.counted((3, 2))[0]) for m in test_control.MODELS.values()] * 3
    for folder in (test_cases.ROOT / case for case in test_cases.CASES):
        model = onnx.load(folder / "model.onnx")
        names = [info.name for info in jn.load(model).inputs]
        arrays = test_cases.recorded(folder / "test_data_set_0", "input")
        found += [(model, dict(zip(names, arrays, strict=True)))] * 4
    return found + [example for sample in SAMPLES for example in sample]


@functools.cache
def conformance_originals():
    """onnx's case for each node, with its integers in the file, where damage reaches them."""
    found = []
    for case in (case for case in node_cases() if "expanded" not in case.name):
        names = [info.name for info in case.model.graph.input]
        feeds = dict(zip(names, case.data_sets[0][0], strict=False))
        for name in (name for name in feeds if getattr(feeds[name], "dtype", None) == "int64"):
            case.model.graph.initializer.append(onnx.numpy_helper.from_array(feeds[name], name))
        found.append((case.model, feeds))
    return found


def damaged_bytes(content, random):
    at, length = random.randrange(len(content)), random.choice([1, 1, 2, 8, 40])
    start = random.randrange(len(content))
    replacement = random.choice(
        [
            *[bytes([content[at] ^ 1 << random.randrange(8)]) + content[at + 1 : at + length]] * 4,
            random.randbytes(length),
            content[start : start + length],
            b"",
        ]
    )
    return content[:at] + replacement + content[at + length :] * (random.random() < 0.95)


def fields_of(message):
    """Each field that is set in `message` or below it, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from fields_of(item)


def damage_field(model, random):
    """Changes, drops or repeats one field, so that the file stays well-formed protobuf."""
    found = list(fields_of(model))
    names = [getattr(owner, field.name) for owner, field in found if field.name == "name"]
    names += [name for node in model.graph.node for name in (node.op_type, *node.output)]
    meaningful = [
        x for part in (*model.graph.node, *model.graph.initializer) for x in fields_of(part)
    ]
    owner, field = random.choice(random.choice([found, meaningful]) or found)
    value = getattr(owner, field.name)
    if field.is_repeated and (field.message_type or random.random() < 0.3):
        at = random.randrange(len(value))
        value.extend([value[at]]) if random.random() < 0.5 else value.pop(at)
    elif field.message_type or random.random() < 0.1:
        owner.ClearField(field.name)
    elif field.is_repeated:
        value[random.randrange(len(value))] = other_than(value[0], names, random)
    else:
        setattr(owner, field.name, other_than(value, names, random))


def other_than(value, names, random):
    if isinstance(value, bytes) and len(value) >= 8:
        at = random.randrange(len(value) // 8) * 8
        return value[:at] + np.int64(random.choice(INTEGERS)).tobytes() + value[at + 8 :]
    if isinstance(value, str | bytes):
        text = random.choice(random.choice([TEXTS, names, names]) or TEXTS)
        return text if isinstance(value, str) else text.encode()
    return random.choice(FLOATS if isinstance(value, float) else (*INTEGERS, *range(17)))


def check_onnx_file(random, device, report, originals=onnx_originals):
    """An ONNX file with damaged bytes or fields."""
    original, feeds = random.choice(originals())
    content = original.SerializeToString()
    if random.random() < 0.25:
        content = damaged_bytes(content, random)
    else:
        model = onnx.ModelProto.FromString(content)
        for _ in range(random.choice([1, 1, 2, 3])):
            with contextlib.suppress(ValueError):  # the field cannot hold that number
                damage_field(model, random)
        content = model.SerializeToString()
    report(repr(content))
    mode, optimize = random.choice(["inference"] * 3 + ["train"]), random.random() < 0.8
    survive(content, feeds, device=device, mode=mode, optimize=optimize)


def places_in(tree):
    """Each key or position in a JSON value, with its owner."""
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places_in(tree[key])


def check_layer_list(random, device, report):
    """A layer list with damaged values, text or weights."""
    feeds = {"x": test_ppljs.X, "other": test_ppljs.OTHER}
    layers, shapes = [random.choice(test_ppljs.CASES)[0]], {k: feeds[k].shape for k in feeds}
    content, weights = test_ppljs.described(layers, shapes)
    content = json.loads(json.dumps(content))
    for _ in range(random.choice([0, 1, 1, 1, 2])):
        places = list(places_in(content))
        settings = [x for owner, key in places if key == "attrs" for x in places_in(owner[key])]
        owner, key = random.choice(random.choice([settings, places]) or places)
        owner[key] = json.loads(json.dumps(random.choice(JSON_VALUES)))
    text = json.dumps(content).encode()
    text = damaged_bytes(text, random) if random.random() < 0.2 else text
    weights = damaged_bytes(weights, random) if weights and random.random() < 0.1 else weights
    report(repr(text))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.json").write_bytes(text)
        Path(folder, "model.bin").write_bytes(weights)
        survive(Path(folder, "model.json"), feeds, device=device)


def survive(source, feeds, **settings):
    """Loads and runs a model. Only one with a Loop may go on until it is stopped."""
    model = None
    try:
        with capped(memory=settings["device"] in ("cpu", "reference")):
            model = jn.load(source, **settings)
            model.run({info.name: feeds[info.name] for info in model.inputs if info.name in feeds})
    except jn.JitnetError:
        pass
    except OutOfTime:
        graphs = model.graph.all_graphs() if model else ()
        assert any(node.kind == "Loop" for graph in graphs for node in graph.nodes), "out of time"


class OutOfTime(BaseException):
    """Like KeyboardInterrupt, it passes every handler."""


@contextlib.contextmanager
def capped(memory):
    """Gives a block `MOST_SECONDS` of processor time, and `MOST_BYTES` more address space."""

    def ring(*_):
        raise OutOfTime

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, ring)
    if memory:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
