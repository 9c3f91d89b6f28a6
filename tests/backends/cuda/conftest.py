"""Fixtures of the GPU's tests."""

import pytest
from devices import gpu, needs_gpu


@pytest.fixture(params=[90, pytest.param(80, marks=needs_gpu)], ids="sm_{}".format)
def generation(request):
    """The device for `wgmma` and, on a card, that for `mma.sync`."""
    return gpu(request.param)
