"""`jn.checkpoint` stores less, and changes no result."""

import numpy as np
import pytest
from devices import COMPILED, normal
from transform_helpers import assert_close, drawn, placed

import jitnet as jn
import jitnet.lang as jl
from jitnet import nn
from jitnet.eager.autograd.tape import Edge
from jitnet.eager.jit.explain import plans_of
from jitnet.runtime.devices import backend_for_architecture
from jitnet.runtime.plan import Plan

BLOCKS, DEPTH, ROWS, WIDTH = 4, 6, 4096, 32


def plain(f):
    return f


def deep(saving):
    def block(x, weights):
        for w in weights:
            x = jn.tanh(x @ w)
        return x

    def loss(weights, x):
        for start in range(0, len(weights), DEPTH):
            x = saving(block)(x, weights[start : start + DEPTH])
        return (x * x).sum()

    return loss


def peak_bytes(f, *args, arch):
    [(plan, sizes)] = plans_of(f, *args).items()
    return Plan(plan.graph, backend_for_architecture(arch)).largest_live_set(sizes)


@pytest.mark.parametrize("arch", ["avx2", "sm_90"])
def test_it_keeps_the_inputs_of_all_blocks_and_the_values_of_one(arch):
    weights, x = [normal(WIDTH, WIDTH)] * (BLOCKS * DEPTH), normal(ROWS, WIDTH)
    full, saved = (
        peak_bytes(jn.grad(deep(f)), weights, x, arch=arch) for f in (plain, jn.checkpoint)
    )
    assert full >= (BLOCKS * DEPTH - 1) * x.nbytes
    assert saved <= (BLOCKS + DEPTH + 3) * x.nbytes


def test_it_still_stores_less_under_vmap():
    weights, x = [normal(WIDTH, WIDTH)] * (BLOCKS * DEPTH), normal(2, ROWS // 2, WIDTH)
    mapped = jn.vmap(deep(jn.checkpoint), (None, 0))
    slope = jn.grad(lambda *args: mapped(*args).sum())
    assert peak_bytes(slope, weights, x, arch="avx2") <= (BLOCKS + DEPTH + 3) * x.nbytes


def test_the_tape_keeps_only_its_inputs():
    def saved(node):
        found = {id(x.storage): x.storage.nbytes for x in node.vjp.inputs}
        for parent in {x.node for x in node.parents if isinstance(x, Edge)}:
            found |= saved(parent)
        return found

    weights, x = [jn.Variable(drawn(4, 4))] * (BLOCKS * DEPTH), drawn(256, 4)
    losses = (deep(saving)(weights, x) for saving in (plain, jn.checkpoint))
    full, few = (sum(saved(loss._edge.node).values()) // x.nbytes for loss in losses)
    assert (full, few) == (2 * BLOCKS * DEPTH + 2, BLOCKS + 2)


@pytest.mark.parametrize(
    ("wrap", "device"), [(plain, "reference"), (jn.jit, "reference"), (jn.jit, COMPILED)]
)
def test_random_numbers_repeat_and_writes_do_not(wrap, device):
    def trained(saving, device):
        jn.seed(0)
        net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).to(device)
        wrap(lambda x: jn.sin(saving(net)(x)).sum().backward())(
            jn.tensor(normal(4, 3), None, device)
        )
        return [x.grad for x in net.parameters()], net.state_dict(), jn.rand(1)

    assert_close(trained(jn.checkpoint, device), trained(plain, "reference"), 1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        jn.grad,
        jn.hessian,
        lambda f: jn.jacobian(jn.grad(f)),
        lambda f: jn.jacobian(jn.jacfwd(f)),
        lambda f: lambda x: jn.vmap(jn.grad(f))(jn.stack([x, 2 * x])),
    ],
)
def test_it_nests_and_takes_any_arguments_and_results(transform):
    def loss(saving):
        def outer(x, captured, *, power):
            y = saving(lambda y: jn.sin(y * captured))(x**power)
            return {"twice": (y, y), "same": x, "top": y.argmax(), "scan": jn.cumprod(y)}

        def total(x):
            found = saving(outer)(x, jn.cos(x), power=2)
            first, second = found["twice"]
            return (first * found["same"] + second * found["scan"])[found["top"]]

        return total

    x = drawn(3)
    assert_close(jn.jit(transform(loss(jn.checkpoint)))(x), jn.jit(transform(loss(plain)))(x))


def test_it_decorates_a_method_and_works_inside_a_loop(wrap):
    class Steps:
        @jn.checkpoint
        def run(self, x):
            return jn.op(lambda x: jl.loop(3, 1.0 + 0 * x, lambda k, s: step(k, s, x)))(x)

    step = jn.checkpoint(lambda k, s, x: jl.compute(x.shape, lambda i: s[i] * x[k]))
    found = wrap(jn.grad(lambda x: Steps().run(x)[0]))(placed([2.0, 3.0, 5.0]))
    assert_close(found, np.array([15, 10, 6]))
