"""`torch.compile` with jitnet's backend gives what eager PyTorch gives."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_programs import (
    DEVICE,
    assert_agree,
    check,
    compiled,
    gradients,
    needs_cuda,
    on_either_device,
)

import jitnet as jn


def randn(*shape, grad=False, device=DEVICE):
    return torch.randn(shape, device=device, requires_grad=grad)


def convnet():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*layers, nn.ConvTranspose2d(8, 4, 2, 2), nn.GroupNorm(2, 4)).to(DEVICE)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_net_trains(layout):
    net = convnet().to(memory_format=layout)
    check(net, randn(2, 3, 10, 10).to(memory_format=layout), tolerance=1e-3)


@on_either_device
def test_a_transformer_layer_trains_at_any_size_with_one_compile(device):
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", batch_first=True, device=device)
    ours = check(layer, randn(3, 20, 32, device=device), dynamic=True, tolerance=1e-3)
    before = jn.stats()
    for batch, length in (5, 7), (2, 33):
        assert_agree(ours, layer, randn(batch, length, 32, device=device), tolerance=1e-3)
    assert (jn.stats().traces, jn.stats().compiles) == (before.traces, before.compiles)


@pytest.mark.parametrize("mask", [None, "src_mask", "src_key_padding_mask"])
def test_the_inference_path_of_a_transformer_layer_keeps_attention_whole(mask):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, device=DEVICE).eval()
    x, hidden = randn(3, 40, 32), torch.ones(40, 40, dtype=torch.bool, device=DEVICE).triu(1)
    masks = {mask: hidden if mask == "src_mask" else hidden[-3:]} if mask else {}
    with torch.no_grad():
        ours = compiled(layer)
        torch.testing.assert_close(ours(x, **masks), layer(x, **masks), rtol=1e-4, atol=1e-4)
        assert "attention" in [kernel.schedule for kernel in jn.explain(ours, x, **masks)]


@pytest.mark.parametrize(
    ("mode", "shape", "settings"),
    [
        ("linear", (2, 3, 7), {"scale_factor": 1.1}),
        ("linear", (2, 3, 100), {"scale_factor": 0.29}),
        ("bilinear", (2, 3, 7, 9), {"scale_factor": (2.3, 0.5)}),
        ("bicubic", (2, 3, 7, 9), {"size": (4, 12), "align_corners": True}),
        ("trilinear", (1, 2, 3, 4, 5), {"scale_factor": 2}),
    ],
)
def test_interpolation_has_the_values_and_gradients_of_eager_mode(mode, shape, settings):
    check(lambda x: functional.interpolate(x, mode=mode, **settings), randn(*shape, grad=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_interpolation_keeps_channels_last_and_is_separable_at_static_sizes(dynamic):
    # With under 16 channels on a GPU, torch traces other strides than its eager kernel gives.
    channels = 16 if DEVICE == "cuda" else 8
    x = randn(2, channels, 6, 10).to(memory_format=torch.channels_last).requires_grad_()
    ours = check(nn.Upsample(scale_factor=2, mode="bilinear"), x, dynamic=dynamic)
    assert dynamic or all("upsample" in kernel.key for kernel in jn.explain(ours, x))


def test_a_float16_loss_is_averaged_before_it_is_rounded():
    scores, classes = randn(40_000, 8).half(), torch.randint(8, (40_000,), device=DEVICE)
    expected = functional.cross_entropy(scores.float(), classes).half()
    torch.testing.assert_close(compiled(functional.cross_entropy)(scores, classes), expected)


@pytest.fixture(params=[False, True], ids=["operands", "statistics"])
def saving(request, monkeypatch):
    """What attention saves for its backward pass."""
    monkeypatch.setattr("jitnet.torch.attention.saves_statistics", lambda *_: request.param)


def test_attention_sums_the_gradients_of_what_it_broadcasts(saving):
    q, k, v = randn(2, 3, 5, 8, grad=True), randn(3, 7, 8, grad=True), randn(1, 1, 7, 4, grad=True)
    check(functional.scaled_dot_product_attention, q, k, v, randn(2, 1, 5, 7), dynamic=True)


@needs_cuda
def test_a_gpu_does_not_run_attention_again_for_its_gradient():
    operands = [randn(2, 4, 200, 64).half().requires_grad_() for _ in range(3)]
    f = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    ours = check(f, *operands, tolerance=1e-2)
    with jn.profile() as profile:
        gradients(ours(*operands), operands)
    assert [kernel.schedule for kernel in profile.kernels].count("attention") == 4


def test_attention_has_the_strides_that_a_view_of_it_needs(saving):
    def f(packed):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(
            q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True
        )
        return y, functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).view(2, 9, -1)

    check(f, randn(2, 9, 3, 4, 8, grad=True))


def test_attention_drops_the_same_weights_in_both_passes(saving):
    q, v = randn(1, 2, 16, 8), torch.eye(16, device=DEVICE).repeat(1, 2, 1, 1).requires_grad_()
    weights = compiled(functional.scaled_dot_product_attention)(q, q, v, dropout_p=0.5)
    assert 0.35 < (weights == 0).float().mean() < 0.65
    seed = torch.randn_like(weights)
    torch.testing.assert_close(torch.autograd.grad(weights, v, seed)[0], weights.mT @ seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, batch_first=True),
        lambda: nn.GRU(4, 6, bidirectional=True, bias=False),
        lambda: nn.RNN(4, 6, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_is_a_loop(make):
    with torch._dynamo.config.patch(allow_rnn=True):
        ours = check(make().to(DEVICE), x := randn(20, 20, 4, grad=True), tolerance=1e-3)
        assert len(jn.explain(ours, x)) < 20


def test_autocast_gives_torchs_types():
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4)).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        check(net, randn(8, 16), tolerance=5e-2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda x: x.permute(2, 0, 1), lambda x: x[1:, ::2, 1:], lambda x: x[:, :1].expand(4, 5, 6)],
)
def test_a_strided_operand_is_read_where_it_lies(view, dynamic):
    def f(x):
        return x * 2 + 1

    ours, x = compiled(f, dynamic=dynamic), view(randn(4, 6, 6))
    ours(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = ours(x)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    torch.testing.assert_close(result, f(x), check_stride=True)
    assert len(jn.explain(ours, x)) == 1


def test_results_alias_as_in_eager_mode():
    def f(x):
        y = x + 1
        return x[1], y, y.t(), y[0], x.clone(), x.clone()

    row, y, turned, first, *copies = check(f, randn(3, 4))(x := randn(3, 4))
    assert row.data_ptr() == x[1].data_ptr()
    assert y.data_ptr() == turned.data_ptr() == first.data_ptr()
    assert len({t.data_ptr() for t in (x, *copies)}) == 3


def test_operands_are_written_to():
    def f(a, b, cache, at):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        a[1:, ::2] *= 3
        cache[:, at] = a[:, :1]
        return cache.sum()

    check(f, randn(3, 4), randn(3, 4), randn(3, 9), torch.tensor([5], device=DEVICE))


def test_empty_and_0d_tensors_and_sizes_as_results():
    def f(x, scale):
        return (x * scale).sum(0), x.shape[0] * 2, torch.cat([x, x]), scale / x.shape[1] ** 0.5

    ours = compiled(f)
    for rows, columns in (2, 3), (4, 5), (0, 5), (1, 7), (6, 2):
        assert_agree(ours, f, randn(rows, columns, grad=True), randn(grad=True))


def test_a_python_float_that_changes_is_no_constant():
    def f(x, rate):
        return x * rate + 1

    ours, x = compiled(f), randn(5)
    for rate in 0.1, 0.2:
        assert_agree(ours, f, x, rate)
    before = jn.stats().traces
    assert_agree(ours, f, x, 0.3)
    assert jn.stats().traces == before


def test_random_ops_follow_torchs_seed():
    @compiled
    def draw(x):
        normal = torch.randn_like(x), torch.randn(x.shape, device=DEVICE), x.clone().normal_()
        uniform = torch.rand_like(x), torch.rand(x.shape, device=DEVICE), x.clone().uniform_()
        coins = torch.bernoulli(x / 4), torch.bernoulli(x, 0.25)
        waits = x.clone().exponential_(2)
        return *normal, *uniform, *coins, waits, torch.randint(2, 7, x.shape, device=DEVICE).float()

    x, runs = torch.ones(20_000, device=DEVICE), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append(torch.stack(draw(x)).cpu())
    assert runs[0].equal(runs[1]) and not runs[0].equal(runs[2])
    moments = (
        [(0, 1)] * 3 + [(1 / 2, 1 / 12)] * 3 + [(1 / 4, 3 / 16)] * 2 + [(1 / 2, 1 / 4), (4, 2)]
    )
    found = torch.stack([runs[0].mean(1), runs[0].var(1)], 1)
    torch.testing.assert_close(found, torch.tensor(moments), rtol=0.03, atol=0.03)
    torch.testing.assert_close(runs[0].corrcoef(), torch.eye(10), rtol=0, atol=0.04)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_has_one_mask_for_both_passes(checkpointed):
    def drop(x):
        return functional.dropout(x, 0.25) * x

    def f(x):
        return (
            torch.utils.checkpoint.checkpoint(drop, x, use_reentrant=False)
            if checkpointed
            else drop(x)
        )

    x = torch.ones(4000, device=DEVICE, requires_grad=True)
    y = compiled(f, fallback=checkpointed)(x)
    assert 0.2 < (y == 0).float().mean() < 0.3
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_node_without_a_converter_runs_in_torch_and_is_listed():
    def f(x):
        return (
            torch.linalg.inv(x @ x.T + torch.eye(4, device=DEVICE)).relu() + torch.fft.fft(x).real
        )

    steps = jn.explain(check(f, x := randn(4, 4, grad=True), fallback=True), x)
    [inverse] = [step for step in steps if "linalg_inv" in step.key]
    assert inverse.schedule == "torch" and "no converter" in str(inverse)
    assert steps[-1].schedule == "map" and "maximum" in steps[-1].source
    with pytest.raises(Exception, match=r"aten\.\w+\.default would run in torch"):
        compiled(f)(x)


def test_a_shape_that_depends_on_data():
    def f(x):
        return (x[x > 0] * 2).softmax(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = check(f, randn(9), fallback=True)
        for x in randn(9), -torch.ones(9, device=DEVICE):
            assert_agree(ours, f, x)


def test_frozen_weights_are_constants_until_they_change():
    nets = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(DEVICE).eval() for _ in range(2)]
    x = randn(4, 8)
    with torch.no_grad():
        for net in nets:
            assert_agree(ours := compiled(net, freeze=True), net, x)
        reads = [buffer.role for kernel in jn.explain(ours, x) for buffer in kernel.reads]
        assert reads.count("input") == 1
        net[0].weight.mul_(2)
        assert_agree(ours, net, x)


def test_an_optimizer_step_compiles():
    nets = [net := nn.Linear(4, 3, device=DEVICE), copy.deepcopy(net)]
    for net, wrap in zip(
        nets, [lambda f: compiled(f, fullgraph=False, fallback=True), lambda f: f], strict=True
    ):
        step = wrap(torch.optim.Adam(net.parameters(), 0.1).step)
        for _ in range(2):
            net(torch.ones(2, 4, device=DEVICE)).square().sum().backward()
            step()
    torch.testing.assert_close(*(net.state_dict() for net in nets))


def test_ops_that_op_db_does_not_reach():
    def f(x, n):
        settings = {"dtype": torch.int64, "device": x.device, "requires_grad": False}
        steps = torch.ops.prims.iota(4, start=1, step=2, **settings)
        return n << 2, n >> n, x.view(torch.int32) + 1, steps

    check(f, randn(5), torch.arange(5, device=DEVICE))


def test_mistakes():
    with pytest.raises(Exception, match="options are fallback and freeze, not speed"):
        torch.compile(torch.sin, backend=jn.torch.backend, options={"speed": 11})(randn(2))
    lookup = compiled(functional.embedding)
    for index in 5, -1:
        with pytest.raises(IndexError, match="out of range"):
            lookup(torch.tensor([index], device=DEVICE), randn(5, 2))
            jn.synchronize()


@needs_cuda
def test_another_stream_is_ordered_with_the_kernels():
    ours, x = compiled(lambda x: x * 2), torch.zeros(1 << 20, device="cuda")
    ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert ours(x.add_(1)).min().item() == 2


@needs_cuda
def test_a_graph_on_two_devices():
    check(
        lambda x, y: (x.sin().cuda() + y).cpu() * x.sum(),
        randn(4, device="cpu", grad=True),
        randn(4),
    )


@on_either_device
def test_a_write_to_a_cache_moves_only_what_it_writes(device):
    def step(cache, count, row, at):
        cache[at] = row
        count += 1
        return cache[:2].sum(0) * count

    own = torch.zeros(4096, 64, device=device), torch.zeros(2, device=device)[1]  # unaligned
    theirs, ours = [x.clone() for x in own], compiled(step)
    for place in 0, 4095, 1:
        rest = randn(1, 64, device=device), torch.tensor([place], device=device)
        torch.testing.assert_close((ours(*own, *rest), own), (step(*theirs, *rest), theirs))
    assert sum(kernel.bytes for kernel in jn.explain(ours, *own, *rest)) < 4096


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[::2, ::2]])
def test_an_update_reads_the_old_value_throughout(view):
    def step(x, y):
        old = x * 2
        x.copy_(x.flip(0) + y.t())
        y.mul_(old).add_(x)
        return old, y[1:]

    own = [randn(6, 6), randn(6, 6)]
    theirs = [x.clone() for x in own]
    torch.testing.assert_close(compiled(step)(*map(view, own)), step(*map(view, theirs)))
    torch.testing.assert_close(own, theirs)


@needs_cuda
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
def test_a_compiled_module_is_captured_in_a_cuda_graph(start):
    layers = torch.nn.Linear(24, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 8)
    net = torch.nn.Sequential(*layers).cuda()
    twin, ours = copy.deepcopy(net), compiled(net)
    assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
    x = torch.randn(16 * 24 + 1, device="cuda")[start:][: 16 * 24].view(16, 24)
    with torch.no_grad():
        ours(x), twin(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ours(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert_close(y, twin(x))
        assert_close(ours(x), twin(x))
    assert_close(net.state_dict(), twin.state_dict())


def test_a_chain_of_16_bit_arithmetic_is_rounded_once():
    def chain(x):
        return 0.5 * torch.tanh(0.8 * (x + 0.04 * x**3))

    x = randn(500).bfloat16()
    torch.testing.assert_close(compiled(chain)(x), chain(x.double()).bfloat16(), rtol=0, atol=1e-4)


def test_a_16_bit_value_with_two_readers_is_the_same_for_both():
    def twice(x):
        y = x * 1.37
        return y, y - x

    x = randn(500).bfloat16()
    torch.testing.assert_close(compiled(twice)(x), twice(x), rtol=0, atol=0)
