"""The wheel, installed outside the checkout, is a backend by name and needs no compiler."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = """
import shutil, sys, torch
assert not any(map(shutil.which, ["cc", "gcc", "g++", "clang++"]))
net, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.randn(2, 4)
ours = torch.compile(net, backend="jitnet", options={"fallback": False})
losses = [f(x).sum() for f in (ours, net)]
torch.testing.assert_close(*[(y, torch.autograd.grad(y, net[0].weight)) for y in losses])
jitnet = sys.modules["jitnet"]
assert jitnet.__file__.startswith(sys.argv[1]) and jitnet.stats().compiles
"""


def test_the_entry_point_works_with_no_compiler(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jitnet", source / "jitnet")
    for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("jitnet-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path), "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", PROGRAM, site], cwd=tmp_path, env=environment, check=True)
