"""The tree of modules: names, modes, freezing and state."""

import copy

import numpy as np
import pytest
from devices import counted, normal

import jitnet as jn
from jitnet import nn


class Tied(nn.Module):
    def __init__(self):  # which does not call the base's
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("scale", np.ones(3, "float32"))

    def forward(self, x):
        return self.second(self.first(x)) * self.scale


class Foreign(nn.Module):
    """Keeps its weights as a model file does."""

    def __init__(self):
        self.table = {"conv/w[0]": jn.Variable([1.0]), "fc.w": jn.Variable([2.0])}

    def own_parameters(self):
        return self.table.items()

    def _own_aliases(self):
        return [("/stem/Conv", self.table["conv/w[0]"])]


def names(pairs):
    return [name for name, _ in pairs]


def frozen(module):
    return [name for name, p in module.named_parameters() if not p.requires_grad]


def arrays(module):
    return {name: x.numpy() for name, x in module.state_dict().items()}


def test_a_tied_weight_is_one_parameter_with_two_names():
    net = Tied()
    assert names(net.named_parameters()) == ["first.weight", "first.bias"]
    assert names(net.named_buffers()) == ["scale"]
    assert list(net.state_dict()) == ["scale", "first.weight", "first.bias", "second.weight"]
    clone = copy.deepcopy(net)
    assert clone.first.weight is clone.second.weight is not net.first.weight


def test_modes_reach_every_module_once():
    shared = nn.Dropout()
    net = nn.Sequential(Tied(), shared, shared)
    assert len(net) == 3
    assert names(net.named_modules()) == ["", "0", "0.first", "0.second", "1"]
    assert net.children() == [net[0], shared]
    assert not any(module.training for module in net.eval().modules())
    assert all(module.training for module in net.train().modules())


def test_freezing_goes_by_any_name():
    net = nn.ModuleDict({"body": Foreign(), "head": Tied()})
    assert frozen(net.freeze("head.second")) == ["head.first.weight"]
    assert frozen(net.freeze().unfreeze("head")) == ["body.conv/w[0]", "body.fc.w"]
    assert frozen(net.unfreeze().freeze("*.bias")) == ["head.first.bias"]
    for pattern in ("body.conv/w[0]", "*/stem/*"):
        assert frozen(net.unfreeze().freeze(pattern)) == ["body.conv/w[0]"]
    with pytest.raises(ValueError, match=r"no parameter matches 'tail'.*'body\.fc\.w'"):
        net.freeze("tail")


def test_a_state_is_a_snapshot_that_loads_again():
    net = Tied()
    state, before = net.state_dict(), arrays(net)
    net.load_state_dict({name: x.astype("float64") + 1 for name, x in before.items()})
    np.testing.assert_equal(arrays(net), {name: x + 1 for name, x in before.items()})
    del state["second.weight"]
    assert net.load_state_dict(state) == ([], [])
    np.testing.assert_equal(arrays(net), before)
    assert net.load_state_dict({"x": 1, "scale": [1, 2, 3]}, strict=False) == (
        ["first.weight", "first.bias", "second.weight"],
        ["x"],
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first.bias": np.zeros(4)}, r"'first.bias' must have the shape \(3,\), not \(4,\)"),
        ({"first.bias": ["a", "b", "c"]}, "'first.bias' must be an array of real numbers"),
        ({"extra": np.zeros(1)}, "unexpected 'extra'"),
        ({"first.bias": None}, "missing 'first.bias'"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    net = Tied()
    before = arrays(net)
    state = {name: x + 1 for name, x in before.items()} | change
    with pytest.raises(ValueError, match=message):
        net.load_state_dict({name: x for name, x in state.items() if x is not None})
    np.testing.assert_equal(arrays(net), before)


def test_a_parameter_cannot_be_lost_by_assignment():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"weight\.assign"):
        layer.weight = layer.weight.detach()


def test_moving_keeps_the_variables():
    net, x = Tied(), normal(2, 3)
    parameters, expected = net.parameters(), net(x).numpy()
    y = net.to("reference")(x)
    assert y.device == net.scale.device == "reference"
    assert list(map(id, net.parameters())) == list(map(id, parameters))
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-6)
    y.sum().backward()
    assert all(p.grad is not None for p in parameters)
    net.zero_grad()
    assert all(p.grad is None for p in parameters)


def test_containers_act_as_lists_and_dicts():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Linear(1, 1)
    layers = nn.ModuleList([a]).append(c)
    layers.insert(1, b)
    assert (list(layers), layers[-1], list(layers[1:])) == ([a, b, c], c, [b, c])
    del layers[0]
    assert names(layers.named_parameters()) == ["1.weight", "1.bias"]
    assert isinstance(nn.Sequential(a, b)[:1], nn.Sequential)
    assert nn.Sequential({"act": a, "fc": c}).fc is c
    table = nn.ModuleDict({"x": a, "y": b})
    assert (table.pop("x"), dict(table), "x" in table) == (a, {"y": b}, False)
    with pytest.raises(IndexError, match="position 2"):
        layers[2]
    with pytest.raises(ValueError, match="expected a Module"):
        nn.Sequential([a, b])
    with pytest.raises(ValueError, match="no method's name"):
        table["train"] = a


def test_given_names_outlast_slicing_inserting_and_deleting():
    net = nn.Sequential({"stem": nn.Linear(1, 1), "act": nn.ReLU(), "head": nn.Linear(1, 1)})
    assert names(net[1:].named_children()) == ["act", "head"]
    assert not net[:1].load_state_dict(net.state_dict(), strict=False).missing_keys
    net.insert(1, nn.Tanh())
    assert names(net.named_children()) == ["stem", "1", "act", "head"]
    del net[0]
    assert names(net.append(nn.Tanh()).named_children()) == ["0", "act", "head", "3"]


def test_jit_follows_changed_layers_and_settings():
    net = nn.Sequential(nn.Sequential(nn.LeakyReLU(0.5)))
    run, x = jn.jit(net), jn.tensor([-4.0], device="reference")
    assert run(x).item() == -2
    net[0][0].negative_slope = 0.25
    assert run(x).item() == -1
    net[0].append(nn.LeakyReLU(3))
    assert run(x).item() == -3
    net[0][1] = nn.Identity()
    assert run(x).item() == -1


def test_what_forward_notes_on_its_module_causes_no_retrace():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return -x

    net = nn.Sequential(*[Counting()] * 2)
    run, x = jn.jit(lambda x: net(x)), jn.tensor([1.0], device="reference")
    run(x)
    with counted() as moved:
        run(x)
    assert (moved.traces, net[0].calls) == (0, 2)
