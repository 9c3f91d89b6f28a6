"""The models of tests/cases give their recorded outputs."""

from pathlib import Path

import onnx
import pytest
from devices import on_each_device
from onnx import numpy_helper
from onnx_models import assert_same

import jitnet as jn

ROOT = Path(__file__).parents[1] / "cases"
CASES = sorted(path.parent.name for path in ROOT.glob("*/model.onnx"))


def recorded(folder, side):
    count = len(list(folder.glob(f"{side}_*.pb")))
    return [
        numpy_helper.to_array(onnx.load_tensor(folder / f"{side}_{n}.pb")) for n in range(count)
    ]


@on_each_device
@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_its_recorded_outputs(case, device):
    model = jn.load(ROOT / case / "model.onnx", device=device)
    folders = sorted((ROOT / case).glob("test_data_set_*"))
    assert folders
    for folder in folders:
        names = [info.name for info in model.inputs]
        results = model.run(dict(zip(names, recorded(folder, "input"), strict=True)))
        for actual, expected in zip(results.values(), recorded(folder, "output"), strict=True):
            assert_same(actual, expected, rtol=1e-3, atol=1e-7)


def test_the_readme_lists_every_case():
    lines = (ROOT / "README.md").read_text().splitlines()
    assert [line.split("`")[1] for line in lines if line.startswith("| `")] == CASES
