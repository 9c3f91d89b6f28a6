"""Two real ranks learn what one process does, and none is left waiting for another."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from devices import in_new_process

import jitnet as jn
from jitnet import distributed
from jitnet.backends.cores import cores
from jitnet.distributed import parallel
from jitnet.distributed.job import buckets, joined

SCRIPT = Path(__file__).with_name("ranks.py")
MPIEXEC = Path(sys.executable).with_name("mpiexec")  # from the package mpich
ON_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}

needs_mpi = pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="mpi4py is missing")


def on_two_ranks(scene, folder, *options):
    launcher = [MPIEXEC, "-launcher", "fork", "-iface", "lo", *options, "-n", "2"]
    environment = os.environ | ON_LOOPBACK | {"PYTHONPATH": str(Path(jn.__file__).parents[1])}
    environment |= {"JITNET_THREADS": "", "OPENBLAS_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "200"}
    command = [*launcher, sys.executable, SCRIPT, scene]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


@needs_mpi
def test_two_ranks_get_the_weights_of_one_process_on_the_whole_batch(tmp_path):
    done = on_two_ranks("train", tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (dict(np.load(tmp_path / f"{rank}-of-2.npz")) for rank in range(2))
    trained = runpy.run_path(SCRIPT)["trained"]
    for name in ("eager", "jitted", "clipped"):
        expected = trained(jitted=False, device="reference", clipped=name == "clipped")
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(
        first["float16_mean"], np.array([60000, 0.5], np.float16), strict=True
    )
    for refusal in (str(first["refusal"]), str(second["refusal"])):
        assert "out of step" in refusal and "[0-2]" in refusal and "[0, 2]" in refusal
    assert first["threads"] == second["threads"] == max(1, cores() // 2)
    assert (first["local_rank"], second["local_rank"]) == (0, 1)
    assert (first["share"].tolist(), second["share"].tolist()) == ([0, 1], [2, 3])


@needs_mpi
@pytest.mark.parametrize(
    ("scene", "words"),
    [
        ("raise", ["rank 1 failed", "ZeroDivisionError"]),
        ("early", ["rank 1 failed", "ZeroDivisionError"]),
        ("exit", ["rank 1 has come to its end"]),
    ],
)
def test_one_failing_rank_ends_the_job_with_its_error(tmp_path, scene, words):
    done = on_two_ranks(scene, tmp_path)
    assert done.returncode != 0 and "TIMED OUT" not in done.stdout + done.stderr
    assert all(word in done.stderr for word in words), done.stderr


@needs_mpi
def test_ranks_that_are_told_only_a_port_find_each_other(tmp_path):
    done = on_two_ranks("mean", tmp_path, "-pmi-port")
    assert done.stdout.count("0.5 of 2") == 2, done.stderr


@pytest.mark.parametrize("told", [{"PMI_ID": "0", "MPI_LOCALNRANKS": "2"}, {"PMIX_RANK": "1"}])
def test_a_rank_whose_mpi_sees_no_peers_does_not_train_alone(monkeypatch, told):
    monkeypatch.setattr(os, "environ", os.environ | told)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", mock.Mock(**{"COMM_WORLD.size": 1}))
    with pytest.raises(jn.DistributedError, match="at least 2 ranks, but mpi4py sees 1"):
        joined.__wrapped__()


def test_a_process_on_its_own_needs_no_mpi():
    script = """
        import sys, jitnet as jn
        print(jn.distributed.rank(), jn.distributed.size(), "mpi4py" in sys.modules)
    """
    assert in_new_process(script) == "0 1 False\n"


def test_a_launched_process_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(jn.DistributedError, match=r"jitnet\[mpi\]"):
        joined.__wrapped__()


def test_a_batch_that_does_not_divide_is_refused(monkeypatch):
    monkeypatch.setattr(parallel, "size", lambda: 2)
    with pytest.raises(
        jn.ShapeError, match="a batch of 5 does not divide among 2 ranks; drop_last"
    ):
        distributed.shard(np.arange(5))


def test_buckets_hold_one_type_and_keep_to_their_size():
    arrays = [np.zeros(n, dtype) for n, dtype in [(2, "f4"), (1, "f8"), (2, "f4"), (9, "f4")]]
    assert list(buckets([*arrays, np.zeros(1, "f4")], 16)) == [[0, 2], [3], [4], [1]]


def test_the_wrapper_forwards_to_its_optimizer(tmp_path):
    net = jn.nn.Linear(2, 2)
    inner = jn.optim.Adam(net.parameters())
    optimizer = distributed.DataParallel(inner)
    optimizer.lr = 0.25
    jn.save_checkpoint(tmp_path / "run", net, optimizer)
    inner.lr = 1.0
    jn.load_checkpoint(tmp_path / "run", net, optimizer)
    assert inner.lr == optimizer.lr == 0.25
    scheduler = jn.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(jn.TraceError, match="must come after"):
        jn.jit(lambda: (scheduler.step(), optimizer.step()))()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: distributed.DataParallel(jn.nn.Linear(1, 1)), jn.ArgumentError, "not a Linear"),
        (lambda: distributed.broadcast([np.ones(2)]), jn.ArgumentError, "only Variables"),
        (lambda: distributed.shard(np.ones(2), np.ones(3)), jn.ShapeError, r"\[2, 3\]"),
        (lambda: distributed.shard([1, 2]), jn.ArgumentError, "first axis, but got int"),
        (lambda: jn.jit(distributed.average)(np.ones(2)), jn.TraceError, "between steps"),
        (lambda: jn.jit(distributed.barrier)(), jn.TraceError, "between steps"),
    ],
)
def test_mistakes(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
