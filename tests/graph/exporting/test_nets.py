"""Modules and loaded models: their names, their modes, and the files on disk."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import jitnet as jn
from jitnet import nn
from jitnet.graph.io import external_data

pytestmark = pytest.mark.filterwarnings("error")


def network():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.5), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 4)).to("reference")


def test_a_module_is_written_in_eval_mode_and_left_in_its_own(exported, normal):
    net = network()
    net(jn.tensor(normal(8, 2, 6, 6) + 3, device="reference"))
    net[2].eval()
    before = {name: value.numpy() for name, value in net.state_dict().items()}
    file = exported(net, normal(2, 2, 6, 6))
    assert [layer.training for layer in net] == [True, True, False, True, True, True, True]
    for name in ("1.running_mean", *dict(net.named_parameters())):
        np.testing.assert_array_equal(file.weights[name], before[name])
    net.eval()
    file.check(normal(5, 2, 6, 6))


def test_a_function_finds_the_modules_that_it_calls(exported, normal):
    body, head = network(), nn.Linear(4, 2).to("reference")
    file = exported(jn.jit(lambda x: head(body(x))), normal(2, 2, 6, 6))
    assert {"body.0.weight", "head.bias"} <= set(file.weights)
    assert body.training
    body.eval()
    file.check(normal(3, 2, 6, 6))


def test_a_global_module_is_found_inside_a_generator(exported, normal):
    scope = {"body": network()}  # it has no __name__, so the function belongs to no module
    exec("def twice(x): return sum(body(x * k) for k in (1, 2))", scope)
    file = exported(scope["twice"], normal(2, 2, 6, 6))
    assert "0.weight" in file.weights and scope["body"].training
    scope["body"].eval()
    file.check(normal(3, 2, 6, 6))


def test_a_closure_may_hold_a_name_that_is_not_assigned_yet(exported, normal):
    def net(x):
        return x + 1 if x.ndim else later

    exported(net, normal(2)).check(normal(3))
    later = None


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm(8)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        return {"logits": self.head(self.norm(x + self.attention(x, x, x)[0]))}


def test_tied_weights_are_written_once(exported):
    net, ids = Tied().to("reference"), np.arange(12).reshape(3, 4) % 11
    file = exported(net, ids[:2, :3], dynamic_axes={"ids": {0: "batch", 1: "length"}})
    assert file.shapes == {"ids": ["batch", "length"], "logits": ["batch", "length", 11]}
    assert [name for name, w in file.weights.items() if w.shape == (11, 8)] == ["embed.weight"]
    file.check(ids)


@pytest.mark.parametrize("mode", ["inference", "train"])
def test_a_pruned_model_with_a_new_head(mode, exported, normal, tmp_path):
    jn.export(network(), tmp_path / "first.onnx", normal(2, 2, 6, 6))
    model = jn.load(tmp_path / "first.onnx", "reference", mode)
    [features] = next(node for node in model.nodes if node.op_type == "MaxPool").outputs
    net = nn.Sequential(model.prune([features]), nn.Conv2d(3, 2, 1).to("reference"))
    file = exported(net, normal(2, 2, 6, 6))
    assert {"0.0.weight", "1.weight", *dict(net.named_parameters())} <= set(file.weights)
    assert "0.6.weight" not in file.weights
    net.eval()
    file.check(normal(3, 2, 6, 6))


QUANTIZED = """
<ir_version: 9, opset_import: ["" : 20]>
net (float[n, 3] values) => (int32[n, 2] totals, float scale)
<int8[3, 2] w = {1, -2, 3, 4, -50, 60}, int8[2] w_zero = {1, -3}> {
    q, scale, zero = DynamicQuantizeLinear(values)
    totals = MatMulInteger(q, w, zero, w_zero)
}"""


def test_a_model_keeps_its_names_and_its_integer_matmuls(exported, normal):
    file = exported(jn.load(onnx.parser.parse_model(QUANTIZED), "reference"), normal(2, 3))
    assert file.shapes == {"values": ["batch", 3], "totals": ["batch", 2], "scale": []}
    assert "MatMulInteger" in file.ops
    file.check(normal(4, 3))


def test_inputs_and_outputs_may_be_nested_repeated_or_passed_through(exported, normal):
    def net(pair, named, scale):
        y = pair[0] * scale + named["mask"]
        return y, y, {"mask": named["mask"]}, None

    a, b, mask = normal(2), normal(3), normal(2)
    file = exported(net, (a, b), {"mask": mask}, 3)
    assert list(file.shapes) == ["pair_0", "pair_1", "mask", "output_0", "output_1", "mask_1"]
    np.testing.assert_allclose(file.run(a, b, mask), [a * 3 + mask] * 2 + [mask], rtol=1e-6)


def test_a_deep_net_needs_no_deep_recursion(exported, normal):
    def net(x):
        for _ in range(600):
            x = jn.sigmoid(x) + 1
        return x

    [y] = exported(net, normal(2)).run(normal(3))
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-y)) + 1, rtol=1e-5)


def test_state_and_fresh_random_numbers_are_refused(exported, normal):
    calls = jn.Variable(0.0, requires_grad=False)
    with pytest.raises(jn.UnsupportedError, match="writes to calls"):
        exported(lambda x: x + calls.assign(calls + 1), normal(2))
    assert calls.item() == 0
    with pytest.raises(jn.UnsupportedError, match="random numbers"):
        exported(lambda x: nn.dropout(x, 0.5, training=True), normal(2))


def test_mistaken_calls_are_named(tmp_path, normal):
    path, x = tmp_path / "net.onnx", normal(2)
    for arguments, message in [
        ((path, jn.exp, x), "takes a module"),
        ((jn.exp, x, path), "the path before the examples"),
        ((jn.exp, path), "needs an example"),
        ((lambda x: None, path, x), "is a `return` missing"),
        ((lambda x: "done", path, x), "must return tensors"),
    ]:
        with pytest.raises(jn.ArgumentError, match=message):
            jn.export(*arguments)


def test_large_weights_go_to_a_file_of_their_own(exported, normal, tmp_path, monkeypatch):
    monkeypatch.setattr(external_data, "_LARGEST_FILE", 1000)
    for _ in range(2):
        net = nn.Sequential(nn.Linear(30, 40), nn.Linear(40, 50)).to("reference")
        file = exported(net, normal(2, 30))
        file.check(normal(3, 30))
        assert file.path.stat().st_size < 2000
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".data", ".onnx"]


@pytest.mark.parametrize("largest", [1000, external_data._LARGEST_FILE])
def test_a_failure_leaves_the_old_files_whole(largest, exported, normal, tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("partial")
        raise OSError("no space left")

    monkeypatch.setattr(external_data, "_LARGEST_FILE", largest)
    exported(nn.Linear(30, 40), normal(2, 30))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        exported(net := nn.Linear(30, 40), normal(2, 30))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert net.training


def test_a_module_is_in_eval_mode_however_it_is_reached(exported, normal):
    net = network()

    class Registry:
        hidden = net

    file = exported(lambda x: nn.Dropout(0.5)(Registry.hidden(x)), normal(2, 2, 6, 6))
    assert all(module.training for module in net.modules())
    file.net = net.eval()
    file.check(normal(3, 2, 6, 6))


def test_a_mode_that_the_net_sets_does_not_outlast_the_export(exported, normal):
    layer = nn.Dropout(0.5)

    def restoring(x):
        mode = layer.training
        y = layer.eval()(x)
        layer.train(mode)
        return y

    exported(restoring, normal(2)).check(normal(3))
    assert layer.training


def test_a_module_that_overrides_train_is_told_of_the_export(exported):
    class ModeDependent(nn.Module):
        scale = 2.0

        def train(self, mode=True):
            self.scale = 2.0 if mode else 3.0
            return super().train(mode)

        def forward(self, x):
            seen.append(self.scale)
            return x * self.scale

    net, seen = ModeDependent(), []
    exported(net, np.ones(2, np.float32))
    assert (seen[0], net.scale) == (3, 2)
