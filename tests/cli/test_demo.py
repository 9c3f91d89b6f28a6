"""`jitnet demo` shows what it promises, and its results are right."""

import re

from jitnet.cli import main


def test_the_demo_shows_an_op_and_runs_and_trains_a_network(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "def distances" in out and "distances|f32[100,64],f32[200,64]|cpu" in out
    assert "def kernel" in out
    nodes, kernels = map(int, re.search(r"(\d+) nodes become (\d+) kernels", out).groups())
    assert kernels < nodes
    errors = [float(error) for error in re.findall(r"Relative error .*: (\S+)", out)]
    assert len(errors) == 3 and max(errors) < 1e-5
    assert float(re.search(r"gets (\S+)% of new points", out)[1]) > 95
