"""These tests need torch. Those not named `test_*` are long, and run under `make torch-full`."""

import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo counts recompilations for each code object, and tests share some."""
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # eager is the answer
        yield
