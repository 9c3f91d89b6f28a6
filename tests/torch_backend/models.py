"""Hugging Face architectures train with no fallback, with eager PyTorch's loss and gradients."""

import copy

import pytest
import torch
from torch_programs import DEVICE, compiled

from bench.support.architectures import NAMES, build

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", NAMES)
def test_two_steps_of_training(name):
    eager, inputs = build(name, 64, 3, DEVICE)
    models = compiled(copy.deepcopy(eager)), eager
    for _ in range(2):
        found = []
        for model in models:
            (loss := model(**inputs).loss).backward()
            found.append((loss, [x.grad for x in model.parameters()], [*model.buffers()]))
            (optimizer := torch.optim.SGD(model.parameters(), 0.01)).step()
            optimizer.zero_grad()
        torch.testing.assert_close(*found, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_autocast_at_changing_batch_sizes(name):
    eager, inputs = build(name, 64, 8, DEVICE)
    models = compiled(copy.deepcopy(eager)), eager
    for batch in 8, 5, 6:
        found = []
        for model in models:
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(**{key: x[:batch] for key, x in inputs.items()}).loss
            slopes = torch.autograd.grad(loss, [*model.parameters()])
            found.append((loss, torch.cat([x.flatten() for x in slopes])))
        (loss, ours), (expected, theirs) = found
        torch.testing.assert_close(loss, expected, rtol=1e-2, atol=0)
        assert (ours - theirs).norm() < 0.1 * theirs.norm()
