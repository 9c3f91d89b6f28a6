"""Schedules follow from structure, and cheap neighbours add no kernels."""

import math

import numpy as np
import pytest
import user_ops
from devices import counted, normal
from onnx.helper import make_node
from onnx_models import check_model, graph_model
from properties import assert_close

import jitnet as jn
import jitnet.lang as jl


def schedules(f, *args):
    return [kernel.schedule for kernel in jn.explain(f, *args)]


@pytest.mark.parametrize(
    ("op", "shapes", "expected"),
    [
        (user_ops.axpy, [(64, 64), (64, 64)], "map"),
        (user_ops.softmax, [(64, 100)], "row"),
        (user_ops.matmul, [(1024, 1024), (1024, 1024)], "contraction"),
        (user_ops.conv2d, [(1, 64, 56, 56), (64, 64, 3, 3)], "contraction"),
        (user_ops.decay, [(64, 100)], "ordered"),
    ],
)
def test_a_users_op_gets_its_schedule_at_exact_and_symbolic_sizes(op, shapes, expected):
    op = jn.op(op.__wrapped__)
    for extra in 0, 1:
        operands = (np.zeros([n + extra * (n > 3) for n in shape], "float32") for shape in shapes)
        *layout_changes, main = schedules(op, *operands)
        assert main == expected
        assert layout_changes in ([], ["map"] * (op.__name__ == "conv2d"))


def chain(text):
    """Nodes from lines such as `y = Add x b`, where `name:number` is an attribute."""
    nodes = []
    for line in text.strip().splitlines():
        output, _, op_type, *words = line.split()
        settings = {name: int(n) for name, n in (word.split(":") for word in words if ":" in word)}
        nodes.append(make_node(op_type, [w for w in words if ":" not in w], [output], **settings))
    return nodes


def model_schedules(text, feeds, constants):
    """The schedules of a graph's kernels, once it is known to agree with onnxruntime."""
    constants = {
        name: np.asarray(x, getattr(x, "dtype", "float32")) for name, x in constants.items()
    }
    model = graph_model(chain(text), feeds, ["y"], constants)
    check_model(model, feeds, rtol=1e-4, atol=1e-4)
    return schedules(jn.load(model), *feeds.values())


def test_batch_norm_add_and_relu_add_no_kernel_to_a_convolution():
    x, w = normal(1, 16, 14, 14), {"w": normal(32, 16, 3, 3)}
    statistics = dict(zip(["scale", "bias", "mean", "var"], abs(normal(4, 32)) + 1, strict=True))
    block = """
        features = Conv x w
        normed = BatchNormalization features scale bias mean var
        joined = Add normed skip
        y = Relu joined
    """
    fused = model_schedules(block, {"x": x, "skip": normal(1, 32, 12, 12)}, w | statistics)
    assert fused == model_schedules("y = Conv x w", {"x": x}, w)
    assert fused.count("contraction") == 1


def test_bias_and_gelu_add_no_kernel_to_a_matmul():
    layer = """
        product = MatMul x w
        h = Add product bias
        scaled = Div h root
        error = Erf scaled
        gate = Add error one
        gated = Mul h gate
        y = Mul gated half
    """
    constants = {"w": normal(48, 96), "bias": normal(96), "root": 2**0.5, "one": 1, "half": 0.5}
    assert model_schedules(layer, {"x": normal(2, 17, 48)}, constants) == ["contraction"]


def test_a_spelled_out_layer_norm_is_one_kernel():
    norm = """
        mean = ReduceMean x last
        centred = Sub x mean
        squares = Pow centred two
        variance = ReduceMean squares last
        padded = Add variance epsilon
        deviation = Sqrt padded
        unit = Div centred deviation
        scaled = Mul unit scale
        y = Add scaled bias
    """
    constants = {"last": np.int64([-1]), "two": 2, "epsilon": 1e-5}
    constants |= dict(zip(["scale", "bias"], normal(2, 48), strict=True))
    assert model_schedules(norm, {"x": normal(2, 17, 48)}, constants) == ["row"]


@pytest.mark.parametrize("axis", [-1, 1, 0])
def test_a_spelled_out_softmax_is_one_kernel(axis):
    softmax = """
        top = ReduceMax x axis
        shifted = Sub x top
        weights = Exp shifted
        total = ReduceSum weights axis
        y = Div weights total
    """
    assert model_schedules(softmax, {"x": normal(5, 17, 48)}, {"axis": np.int64([axis])}) == ["row"]


def test_a_jitted_convolution_block_has_the_kernels_of_its_convolution():
    def block(x, w, scale, bias, skip):
        return jn.relu(user_ops.conv2d(x, w) * scale + bias + skip)

    x, w, skip = normal(1, 16, 14, 14), normal(32, 16, 3, 3), normal(1, 32, 14, 14)
    operands = x, w, *normal(2, 32, 1, 1), skip
    assert schedules(block, *operands) == schedules(jn.op(user_ops.conv2d.__wrapped__), x, w)
    expected = np.maximum(user_ops.numpy_conv2d(x, w) * operands[2] + operands[3] + skip, 0)
    assert_close(jn.jit(block)(*operands), expected, "float32", scale=10)


def test_a_jitted_layer_with_gelu_is_one_launch():
    layer = jn.jit(lambda x, w, bias: jn.gelu(x @ w + bias))
    x, w, bias = normal(17, 48), normal(48, 96), normal(96)
    with counted() as cost:
        actual = layer(x, w, bias)
    h = x.astype(float) @ w + bias
    assert_close(actual, h * (1 + np.vectorize(math.erf)(h / 2**0.5)) / 2, "float32", scale=4)
    assert (cost.launches, schedules(layer, x, w, bias)) == (1, ["contraction"])


def test_a_jitted_layer_norm_is_one_kernel_at_exact_and_symbolic_sizes():
    def norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / ((centred**2).mean(-1, keepdims=True) + 1e-5) ** 0.5

    fused = jn.jit(norm)
    for x in normal(2, 17, 48), normal(3, 5, 33):
        assert schedules(fused, x) == ["row"]
        assert_close(fused(x), norm(x.astype(float)), "float32")


def test_views_dissolve_into_what_reads_them():
    def moved(x):
        return jn.exp(jn.flip(x.reshape(6, 4, 5).transpose(2, 0, 1), 1)[1:, ::2].reshape(-1, 4))

    assert schedules(moved, normal(120)) == ["map"]


def test_a_product_with_two_readers_is_computed_once():
    def forked(x, w):
        h = x @ w
        return h.sum(0), jn.relu(h)

    assert schedules(forked, normal(64, 64), normal(64, 64)).count("contraction") == 1


def test_a_constant_may_ignore_a_summed_axis_that_is_symbolic():
    w = normal(5, 20)

    @jn.op
    def pooled(x):
        table, (rows, channels, length) = jl.constant(w), x.shape

        def process(i, j):
            return jl.sum(
                x[i, c, k] * table[c, j] for c in jl.range(channels) for k in jl.range(length)
            )

        return jl.compute((rows, 20), process)

    for x in normal(9, 5, 3), normal(9, 5, 7):
        assert_close(pooled(x), x.astype(float).sum(2) @ w, "float32", scale=4)


def test_a_mask_that_is_repeated_for_every_row_is_stored_once():
    def masked(x, mask):
        bias = jn.log(jn.broadcast_to(mask[:, None], x.shape))
        return jn.softmax(x + bias, -1), jn.softmax(x * x + bias, -1) @ x

    kernels = jn.explain(masked, normal(2, 64, 64), normal(2, 64))
    assert "f32[2,64,64],f32[2,64]|" in kernels[1].key


def test_a_repeated_mask_stays_small_for_every_layer_that_builds_it_again():
    def layers(x, mask):
        for _ in range(3):
            bias = jn.log(jn.broadcast_to(mask[:, None], x.shape) + 2)
            x = jn.softmax(x + bias, -1) @ x
        return x

    kernels = jn.explain(layers, normal(2, 64, 64), normal(2, 64))
    assert [kernel.bytes for kernel in kernels if "log" in kernel.source] == [2 * 4 * 2 * 64]


@pytest.mark.parametrize("arch", [None, "sm_90"])
def test_upsampling_leaves_its_channels_where_a_convolution_reads_them(arch):
    def decoder(x, skip, inner, outer):
        enlarged = jn.interpolate(jn.conv(x, inner, padding=1), scale_factor=2)
        joined = jn.concatenate([enlarged, jn.conv(skip, inner, padding=1)], 1)
        return jn.conv(joined, outer, padding=1)

    shapes = (2, 32, 18, 18), (2, 32, 36, 36), (32, 32, 3, 3), (32, 64, 3, 3)
    kernels = jn.explain(jn.jit(decoder, 16), *(normal(*shape) for shape in shapes), arch=arch)
    assert [kernel.schedule for kernel in kernels[-2:]] == ["contraction"] * 2
