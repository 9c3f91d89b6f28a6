"""The kernel cache: a second process compiles nothing, and a bad file is only a miss."""

import errno
import itertools
import json
import os
import resource
import tempfile

import llvmlite
import numpy as np
import onnx
import pytest
from devices import counted, in_new_process, normal, whole
from onnx.helper import make_node
from onnx_models import graph_model
from properties import assert_equal

import jitnet as jn
from jitnet.backends import compilation
from jitnet.backends.compilation import Toolchain
from jitnet.backends.cpu.targets import host
from jitnet.eager.jit.explain import plans_of
from jitnet.runtime import disk_cache, kernel_cache
from jitnet.utils.lru import LRUCache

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
        [plan] = plans_of(op := jn.op(lambda x: x + number), whole(3))
        remembered = LRUCache(8)
        for library in plan.backend.runtime_library:
            [code] = kernel_cache.fetch(plan.backend, [library])
            remembered.put((plan.backend, library.digest), code)
        with monkeypatch.context() as patch, counted() as cost:
            patch.setattr(kernel_cache, "_LOADED", remembered)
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
    source = f"""
        import json, sys
        import jitnet as jn
        from devices import normal

        y = jn.load({str(tmp_path / "m.onnx")!r}).run({{"x": normal(2, 3, 5, 5)}})["y"]
        print(json.dumps([y.tolist(), jn.stats().compiles, "numba" in sys.modules]))
    """
    cold, warm = (
        json.loads(in_new_process(source, JITNET_CACHE_DIR=tmp_path, PYTHONHASHSEED=seed))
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
    disk_cache.write("aa", b"code")
    (folder / "aa.kernel").rename(folder / "bb.kernel")
    assert disk_cache.read("bb") is None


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
    digests, others = [letter * 32 for letter in "cba"], ["add.kernel", "tmp12345678.partial"]
    for age, digest in enumerate(digests):
        disk_cache.write(digest, bytes(1000))
        os.utime(folder / f"{digest}.kernel", (100 - age, 100 - age))
    for name in others:
        (folder / name).write_bytes(bytes(9000))
    disk_cache.trim(2500)
    assert set(os.listdir(folder)) == {*others, *(f"{digest}.kernel" for digest in digests[:2])}


def test_the_folder_and_its_files_are_private(folder):
    before = os.umask(0)
    try:
        disk_cache.write("aa", b"code")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "aa.kernel")] == [0, 0]


@pytest.mark.filterwarnings("ignore:jitnet ignores cached files")
def test_a_file_that_another_user_could_have_written_is_not_taken(folder, monkeypatch):
    disk_cache.write("aa", b"code")
    assert disk_cache.read("aa") == b"code"
    (folder / "aa.kernel").chmod(0o666)
    assert disk_cache.read("aa") is None
    (folder / "aa.kernel").chmod(0o600)
    if os.getuid() == 0:
        os.chown(folder / "aa.kernel", 1234, -1)
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    assert disk_cache.read("aa") is None


def test_a_pipe_in_a_kernels_place_is_not_waited_for(folder):
    folder.mkdir()
    os.mkfifo(folder / "aa.kernel")
    assert disk_cache.read("aa") is None


def test_a_user_with_no_home_gets_no_folder_in_the_working_directory(monkeypatch):
    monkeypatch.delenv("JITNET_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert disk_cache.folder().is_absolute()


def test_a_full_disk_costs_only_the_compile_and_leaves_no_part_of_a_file(folder, compiles):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        counts = compiles(), compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (counts, list(folder.iterdir())) == ((1, 1), [])


def test_writing_keeps_the_folder_bounded_while_files_vanish(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 5000)
    monkeypatch.setattr(
        disk_cache, "entries", lambda found=disk_cache.entries: [folder / "gone", *found()]
    )
    for number in reversed(range(20)):
        disk_cache.write(f"{number:02x}" * 16, bytes(1000))
    assert len(list(folder.iterdir())) == 4


def test_another_processor_or_version_gives_a_kernel_another_name(monkeypatch):
    here = host()
    machines = here, here._replace(cpu="other"), here._replace(features="+other")
    digests = {Toolchain("module", machine).digest("source") for machine in machines}
    monkeypatch.setattr(compilation, "generator_digest", compilation.generator_digest.__wrapped__)
    monkeypatch.setattr(llvmlite, "__version__", "0.0")
    assert len(digests | {Toolchain("module", here).digest("source")}) == 4


def test_eight_processes_fill_one_cache_and_one_dies_as_it_writes(tmp_path, monkeypatch):
    source = """
        import os, signal, sys
        import numpy as np
        import jitnet as jn
        from jitnet.backends.cpu.llvm import toolchain  # so that no child has to import numba

        def work():
            x = np.arange(9, dtype="float32")
            return all(np.array_equal(jn.op(lambda x: x * n)(x), x * n) for n in (2, 3))

        def child(number):
            if number == 0:
                os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
                jn.op(lambda x: x * 5)(np.ones(9))
            os._exit(0 if work() else 1)

        jn.op(lambda x: -x)(np.ones(9))
        children = [os.fork() or child(number) for number in range(8)]
        print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children))
        print(work(), jn.stats().compiles - 1)
    """
    said = in_new_process(source, JITNET_CACHE_DIR=tmp_path).splitlines()
    assert said == ["-9 0 0 0 0 0 0 0", "True 0"]
    assert len(list(tmp_path.glob("*.partial"))) == 1
    monkeypatch.setenv("JITNET_CACHE_DIR", str(tmp_path))
    assert set(disk_cache.entries()) == set(tmp_path.iterdir())
