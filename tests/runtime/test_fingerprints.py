"""What the cache remembers of jitnet's code and of the processor is never stale."""

import functools
import os

import onnx
import pytest
from devices import in_new_process, normal
from onnx_models import node_model

from jitnet.backends import fingerprint
from jitnet.backends.cpu import targets
from jitnet.runtime import fingerprints


@pytest.fixture
def anew(tmp_path, monkeypatch):
    """Calls a function as a new process would that then saves a plan."""
    monkeypatch.setenv("JITNET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "_UNSAVED", {})
    fingerprints.source()  # the real one, before a test replaces what it reads

    def call(function):
        found = function.__wrapped__()
        fingerprints.save()
        return found

    return call


def test_the_source_is_remembered_only_while_no_file_is_touched(tmp_path, monkeypatch, anew):
    source, reads = tmp_path / "module.py", []
    files = functools.partial(fingerprint._files_under, str(tmp_path), "")
    monkeypatch.setattr(fingerprint, "_source_files", lambda: [*files()])
    monkeypatch.setattr(
        fingerprints, "package_digest", lambda: reads.append(1) or source.read_bytes()
    )
    source.write_bytes(b"one")
    assert fingerprint.installation_stamp() is None
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    assert (anew(fingerprints.source), anew(fingerprints.source), len(reads)) == (b"one", b"one", 1)
    before = source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_bytes(b"two")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert anew(fingerprints.source) == b"two"


@pytest.mark.parametrize("stamp", [b"another processor", None])
def test_a_processor_is_remembered_only_under_its_own_stamp(monkeypatch, anew, stamp):
    here, other = targets.host(), targets.ARCHITECTURES["neon"]._replace(cpu="another")
    assert anew(fingerprints.processor) == here
    monkeypatch.setattr(targets, "host", lambda: other)
    assert anew(fingerprints.processor) == here
    monkeypatch.setattr(targets, "host_stamp", lambda: stamp)
    assert anew(fingerprints.processor) == other


def test_a_warm_start_needs_no_llvm(tmp_path):
    onnx.save(node_model("Neg", normal(4))[0], path := tmp_path / "model.onnx")
    source = f"""
        import sys
        import numpy as np
        import jitnet as jn

        [y] = jn.load({str(path)!r}).run({{"input0": np.ones(4, "f")}}).values()
        print(y.sum(), "llvmlite.binding" in sys.modules)
    """
    said = [in_new_process(source, JITNET_CACHE_DIR=tmp_path / "cache").split() for _ in range(2)]
    assert said == [["-4.0", "True"], ["-4.0", "False"]]
