"""Checkpoints: a resumed run is the same run, and a bad file or a failed save harms nothing."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from devices import counted, normal

import jitnet as jn
from jitnet import nn
from jitnet.eager.ops import rng
from jitnet.utils import pytree
from jitnet.utils.atomic import replacing


class Run:
    def __init__(self, seed, width=8, optimizer=jn.optim.AdamW, device="reference"):
        jn.seed(seed)
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3)
        net = nn.Sequential(*layers).to(device)
        optimizer = optimizer(net.parameters(), lr=0.01 * seed)
        scheduler = jn.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        self.parts, x = (net, optimizer, scheduler), jn.tensor(normal(6, 4), device=device)

        @jn.jit
        def step(x):
            optimizer.zero_grad()
            loss = nn.cross_entropy(net(x), np.arange(6) % 3)
            loss.backward()
            optimizer.step()
            scheduler.step()
            return loss

        self.train = lambda steps: [step(x).item() for _ in range(steps)]

    def state(self):
        states = [part.state_dict() for part in self.parts], rng.get_state()
        return pytree.map_leaves(lambda x: np.asarray(x).tobytes(), states)


@pytest.fixture
def saved(tmp_path):
    run, path = Run(1), tmp_path / "run.safetensors"
    run.train(1)
    jn.save_checkpoint(path, *run.parts)
    return path


def test_a_checkpoint_of_format_1_resumes_as_it_did_in_the_release_that_saved_it():
    """0.1.0 saved the file after three such steps, and then went on to these numbers."""
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 1))
    optimizer = jn.optim.AdamW(net.to("reference").parameters())
    scheduler = jn.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    path = Path(__file__).with_name("checkpoint_1.safetensors")
    jn.load_checkpoint(path, net, optimizer, scheduler)
    x, losses = jn.tensor(np.sin(np.arange(24.0)).reshape(8, 3), "float32", "reference"), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := ((net(x) - 1) ** 2).mean()).backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    np.testing.assert_allclose(losses, [0.0903107, 0.0328361, 0.0336395], 1e-4)
    np.testing.assert_allclose(net[1].running_var, [0.744474, 0.671253, 0.655173, 0.584889], 1e-5)


def test_a_resumed_run_goes_on_bit_for_bit(tmp_path):
    path, run = tmp_path / "run.safetensors", Run(1, device="cpu")
    run.train(3)
    jn.save_checkpoint(path, *run.parts)
    expected = run.train(4), run.state()

    fresh = Run(2, device="cpu")
    jn.load_checkpoint(path, *fresh.parts)
    assert (fresh.train(4), fresh.state()) == expected

    jn.load_checkpoint(path, *run.parts)
    with counted() as moved:
        assert (run.train(4), run.state()) == expected
    assert moved.traces == 0


def test_the_file_is_plain_safetensors_and_loads_without_its_optimizer(saved):
    net = Run(2).parts[0]
    jn.load_checkpoint(saved, net)
    assert np.array_equal(safetensors.numpy.load_file(saved)["model/0.weight"], net[0].weight)


def test_low_precision_dtypes_are_kept(tmp_path):
    first, second = (nn.Linear(2, 2, device="reference", dtype="bfloat16") for _ in range(2))
    jn.save_checkpoint(tmp_path / "half", first)
    jn.load_checkpoint(tmp_path / "half", second)
    assert first.weight.numpy().tobytes() == second.weight.numpy().tobytes()
    with pytest.raises(jn.ModelError, match="saved without the optimizer"):
        jn.load_checkpoint(tmp_path / "half", second, jn.optim.SGD(second.parameters()))


def refused(path, run, message):
    before = run.state()
    with pytest.raises(jn.ModelError, match=message):
        jn.load_checkpoint(path, *run.parts)
    return run.state() == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "not a whole safetensors file"),
        (lambda data: data[:-5], "not a whole safetensors file"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data.replace(b"0.999", b"0.998"), "damaged"),
        (lambda data: data.replace(b'checkpoint":"1"', b'checkpoint":"9"'), "has version 9"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "no format version"),
    ],
)
def test_a_bad_file_changes_nothing(saved, spoil, message):
    saved.write_bytes(spoil(saved.read_bytes()))
    assert refused(saved, Run(2), message)


def test_another_runs_file_changes_nothing(saved):
    assert refused(saved, Run(2, width=5), r"must have the shape \(5, 4\), not \(8, 4\)")
    assert refused(saved, Run(2, optimizer=jn.optim.Adam), "that of AdamW, not Adam")
    assert refused(saved.with_name("absent"), Run(2), "no checkpoint file")
    run = Run(2)
    run.parts[0].register_buffer("extra", [1.0])  # so the optimizer fits, and must be put back
    assert refused(saved, run, "missing 'extra'")


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    def fail_halfway(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("the disk is full")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", fail_halfway)
    with pytest.raises(OSError, match="disk is full"):
        jn.save_checkpoint(saved, *Run(2).parts)
    assert (saved.read_bytes(), os.listdir(saved.parent)) == (before, [saved.name])


def test_what_was_loaded_outlives_the_file(saved):
    run = Run(2)
    jn.load_checkpoint(saved, *run.parts)
    content = saved.read_bytes()
    saved.write_bytes(b"")
    jn.save_checkpoint(saved, *run.parts)
    np.testing.assert_equal(*map(safetensors.numpy.load, (saved.read_bytes(), content)))


def test_writing_by_rename_acts_like_a_plain_write(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o640)
    link.symlink_to(file)
    with replacing(link) as partial:
        partial.write_text("new")
    assert (link.is_symlink(), file.read_text(), file.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )
    with pytest.raises(FileNotFoundError, match="absent/file"):
        jn.save_checkpoint(tmp_path / "absent" / "file", nn.ReLU())
    with pytest.raises(ValueError, match="not a regular file"):
        jn.save_checkpoint(tmp_path, nn.ReLU())
    with pytest.raises(ValueError, match="a path and then a Module"):
        jn.save_checkpoint(nn.ReLU(), file)
