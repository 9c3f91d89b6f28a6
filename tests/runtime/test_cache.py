"""The kernel cache: a second process compiles nothing, and a bad file is only a miss."""

import errno
import itertools
import json
import os
import tempfile

import numpy as np
import onnx
import pytest
from devices import counted, in_new_process, normal, whole
from onnx.helper import make_node
from onnx_models import graph_model
from properties import assert_equal

import jitnet as jn
from jitnet.runtime import cache, disk
from jitnet.runtime.bounded import Bounded

_UNUSED_NUMBERS = itertools.count(987_001)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, in a process that has run a kernel before."""
    jn.op(lambda x: x + 1)(whole(3))
    monkeypatch.setenv("JITNET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Runs one new kernel as if none of it were in memory, and says how many were compiled."""
    number = next(_UNUSED_NUMBERS)

    def run():
        [plan] = (op := jn.op(lambda x: x + number)).plans(whole(3))
        remembered = Bounded(8)
        for routine in plan.backend.support:
            remembered.remember(routine.digest, cache.fetch(plan.backend, [routine])[0])
        with monkeypatch.context() as patch, counted() as cost:
            patch.setattr(cache, "_LOADED", remembered)
            assert_equal(op(whole(3)), whole(3) + number)
        return cost.compiles

    return run


def test_a_second_process_runs_a_model_without_compiling_or_importing_numba(tmp_path):
    nodes = [
        make_node("Conv", ["x", "w"], ["features"], pads=[1, 1, 1, 1]),
        make_node("Relu", ["features"], ["active"]),
        make_node("Flatten", ["active"], ["flat"]),
        make_node("MatMul", ["flat", "head"], ["scores"]),
        make_node("Softmax", ["scores"], ["y"]),
    ]
    weights = {"w": normal(8, 3, 3, 3) / 9, "head": normal(200, 10) / 9}
    onnx.save(graph_model(nodes, {"x": normal(2, 3, 5, 5)}, ["y"], weights), tmp_path / "m.onnx")
    script = f"""
        import json, sys
        import jitnet as jn
        from devices import normal

        y = jn.load({str(tmp_path / "m.onnx")!r}).run({{"x": normal(2, 3, 5, 5)}})["y"]
        print(json.dumps([y.tolist(), jn.stats().compiles, "numba" in sys.modules]))
    """
    cold, warm = (
        json.loads(in_new_process(script, JITNET_CACHE_DIR=tmp_path, PYTHONHASHSEED=seed))
        for seed in (1, 2)
    )
    assert cold[1] > 0
    assert warm == [cold[0], 0, False]
    np.testing.assert_allclose(np.sum(cold[0], 1), 1, 1e-6)


def test_equal_ops_share_a_kernel_in_memory(folder):
    number = next(_UNUSED_NUMBERS)
    with counted() as cost:
        jn.op(lambda x: x * number)(whole(3))
        jn.op(lambda other: other * number)(whole(3))
    assert (cost.traces, cost.compiles, cost.cache_hits) == (2, 1, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:100] + bytes([content[100] ^ 1]) + content[101:],
    ],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, compiles, damage):
    assert (compiles(), compiles()) == (1, 0)
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert (compiles(), compiles()) == (1, 0)


def test_another_kernels_file_is_not_taken(folder):
    disk.write("aa", b"code")
    (folder / "aa.kernel").rename(folder / "bb.kernel")
    assert disk.read("bb") is None


def test_a_read_only_folder_is_read_and_not_written(folder, compiles, monkeypatch):
    def refuse(*args, **kwargs):  # permissions alone would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkstemp", refuse)
        assert (compiles(), compiles()) == (1, 1)
    assert compiles() == 1
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    assert compiles() == 0


def test_a_file_in_the_folders_place_is_left_alone(folder, compiles):
    folder.write_text("not a folder")
    assert (compiles(), compiles()) == (1, 1)
    assert folder.read_text() == "not a folder"


def test_trimming_removes_the_oldest_kernels_and_no_other_files(folder):
    for age, digest in enumerate(["cc", "bb", "aa"]):
        disk.write(digest, bytes(1000))
        os.utime(folder / f"{digest}.kernel", (100 - age, 100 - age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    disk.trim(2500)
    assert sorted(path.name for path in folder.iterdir()) == ["bb.kernel", "cc.kernel", "notes.txt"]
