import pytest

import jitnet as jn


@pytest.fixture(params=[lambda f: f, jn.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param
