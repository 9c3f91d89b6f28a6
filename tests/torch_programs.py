"""Compiling a PyTorch program with jitnet, and comparing it with eager PyTorch."""

import copy

import pytest
import torch
from devices import HAS_GPU
from torch.utils._pytree import tree_leaves

import jitnet as jn

HAS_CUDA = HAS_GPU and torch.cuda.is_available()
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="there is no GPU for torch")
on_either_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=needs_cuda)]
)
DEVICE = "cuda" if HAS_CUDA else "cpu"
"""The device for tests that run on only one."""


def compiled(f, *, fallback=False, freeze=False, fullgraph=True, **settings):
    options = {"fallback": fallback, "freeze": freeze}
    return torch.compile(
        f, backend=jn.torch.backend, options=options, fullgraph=fullgraph, **settings
    )


def tensors_of(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def gradients(results, leaves):
    """The gradients of `leaves`, for cotangents that depend only on the results' shapes."""
    results = [y for y in tensors_of(results) if y.requires_grad]
    leaves = [x for x in tensors_of(leaves) if x.requires_grad]
    if not (results and leaves):
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    return torch.autograd.grad(results, leaves, seeds, allow_unused=True, materialize_grads=True)


def assert_agree(ours, eager, *args, tolerance=1e-4):
    """Results, their strides, gradients and the state of a module must be eager PyTorch's."""
    found = []
    for f in ours, eager:
        own = copy.deepcopy(args)
        results = f(*own)
        is_module = isinstance(f, torch.nn.Module)
        parameters, buffers = ([*f.parameters()], [*f.buffers()]) if is_module else ([], [])
        found.append((results, gradients(results, [own, parameters]), tensors_of(own), buffers))
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
    for x, y in zip(*(tensors_of(results) for results, *_ in found), strict=True):
        assert all(n < 2 or a == b for n, a, b in zip(x.shape, x.stride(), y.stride(), strict=True))


def check(f, *args, tolerance=1e-4, **settings):
    """Compiles a copy of `f`, which must agree with `f`, and returns it."""
    ours = compiled(copy.deepcopy(f), **settings)
    assert_agree(ours, f, *args, tolerance=tolerance)
    return ours
