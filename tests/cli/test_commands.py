"""The subcommands that look into a model report what is so, as text and as JSON."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from devices import gpu, needs_gpu, normal
from onnx_texts import parsed_with

import jitnet as jn

NETWORK = """
network (float[batch, 16] x) => (float[batch, 32] y) {
    [dense] product = MatMul(x, w)
    ["the \\"scores\\""] y = Softmax(product)
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed_with(NETWORK, w=normal(16, 32)), "model.onnx")
    np.savez("in.npz", x=normal(8, 16))


@pytest.fixture
def report(jitnet):
    def call(line, status=0):
        result, out, err = jitnet(f"{line} --json")
        assert result == status, err
        return json.loads(out, parse_constant=pytest.fail)

    return call


def test_a_lone_input_may_be_an_npy_file_in_either_byte_order(jitnet, report):
    np.save("x.npy", normal(8, 16).astype(">f4"))
    report("run model.onnx --inputs x.npy --output lone.npz")
    report("run model.onnx --inputs in.npz --output named.npz")
    np.testing.assert_array_equal(np.load("lone.npz")["y"], np.load("named.npz")["y"])
    np.save("x.npy", np.array([{}]), allow_pickle=True)
    assert "numeric arrays" in jitnet("run model.onnx --inputs x.npy")[2]


def test_run_checks_against_the_reference(jitnet, report):
    found = report("run model.onnx --inputs in.npz --check")
    assert found["outputs"] == [{"name": "y", "dtype": "float32", "shape": [8, 32]}]
    assert found["check"]["passed"] and found["check"]["error"] < 1e-5
    assert "agree with the reference" in jitnet("run model.onnx --inputs in.npz --check")[1]


def test_the_check_names_the_first_tensor_that_differs(jitnet, report):
    line = "run model.onnx --inputs in.npz --check --device reference --precision bf16"
    assert report(line)["check"]["error"] > 1e-4
    first = report(f"{line} --tolerance 1e-4", status=1)["check"]["first"]
    assert (first["tensor"], first["node"]) == ("product", "MatMul node 'dense'")
    assert "first tensor that differs is 'product'" in jitnet(f"{line} --tolerance 1e-4")[1]


def test_the_check_tells_a_fault_that_only_fusion_shows(report, monkeypatch):
    def run(model, feeds, outputs=None, run=jn.Model.run):
        return run(model, feeds, outputs) if outputs else {"y": np.full((8, 32), np.nan, "f4")}

    monkeypatch.setattr(jn.Model, "run", run)
    check = report("run model.onnx --inputs in.npz --check --device reference", status=1)["check"]
    assert check["error"] is None and check["first"]["tensor"] == "y"
    assert check["first"]["only_fused"]


def test_the_check_gives_both_devices_the_same_random_numbers(report):
    text = "noise (float[4] x) => (float[4] y) { y = RandomUniformLike(x) }"
    onnx.save(parsed_with(text), "noise.onnx")
    assert report("run noise.onnx --check --device reference")["check"]["passed"]


def test_bench_puts_onnxruntime_beside_jitnet(jitnet, report):
    found = report("bench model.onnx --inputs in.npz --seconds 0.01 --onnxruntime")
    ours, theirs = found["engines"]
    assert (ours["engine"], theirs["engine"]) == ("jitnet", "onnxruntime")
    assert 0 < ours["fastest_ms"] <= ours["median_ms"] <= ours["p90_ms"] and ours["runs"] >= 4
    assert found["speedup"] == theirs["median_ms"] / ours["median_ms"] and found["error"] < 1e-5
    assert "median ms" in jitnet("bench model.onnx --inputs in.npz --seconds 0.01")[1]


def test_profile_ranks_kernels_with_their_nodes_and_rates(jitnet, report):
    found = report("profile model.onnx --inputs in.npz --runs 3 --trace trace.json")
    kernels = found["kernels"]
    assert [k["ms"] for k in kernels] == sorted((k["ms"] for k in kernels), reverse=True)
    assert sum(k["ms"] for k in kernels) == pytest.approx(found["ms"])
    [dense] = [kernel for kernel in kernels if "dense" in kernel["nodes"]]
    assert dense["operations"] == 2 * 8 * 16 * 32
    assert dense["bytes"] == 4 * (8 * 16 + 16 * 32 + 8 * 32)
    assert dense["gflops"] == pytest.approx(dense["operations"] / dense["ms"] / 1e6)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert len(events) == 3 * len(kernels) and {event["ph"] for event in events} == {"X"}
    assert sum(event["dur"] for event in events) == pytest.approx(3e3 * found["ms"])
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    lines = jitnet("profile model.onnx --inputs in.npz --top 1")[1].splitlines()
    assert "GFLOP/s" in lines[0] and not lines[2]


def test_inspect_lists_what_a_model_holds(jitnet, report):
    found = report("inspect model.onnx")
    assert [(x["name"], x["dtype"], x["shape"]) for x in found["inputs"] + found["outputs"]] == [
        ("x", "float32", ["batch", 16]),
        ("y", "float32", ["batch", 32]),
    ]
    assert {x["name"] for x in found["operators"]} == {"MatMul", "Softmax"}
    assert found["parameters"] == [
        {"dtype": "float32", "tensors": 1, "elements": 512, "bytes": 2048}
    ]
    assert found["unsupported"] == [] and "float32[batch, 16]" in jitnet("inspect model.onnx")[1]


def test_inspect_lists_all_that_is_unsupported(jitnet, report):
    text = "odd (float[2] x) => (float[2] z) { y = local.Levitate(x)  z = Relu<lift=1>(y) }"
    onnx.save(parsed_with(text), "odd.onnx")
    first, second = report("inspect odd.onnx")["unsupported"]
    assert "local::Levitate" in first and "'lift'" in second
    assert f"Unsupported:\n  {first}\n  {second}\n" in jitnet("inspect odd.onnx")[1]


def test_explain_goes_from_nodes_to_assembly(jitnet, report):
    found = report("explain model.onnx --inputs in.npz --kernel 0")
    [kernel] = found["kernels"]
    assert [node["name"] for node in found["nodes"]] == ["dense"]
    assert kernel["schedule"] == "contraction" and kernel["writes"] == ["f32[8,32]"]
    assert "def kernel" in kernel["source"] and "kernel:" in kernel["assembly"]
    out = jitnet("explain model.onnx --device reference")[1]
    assert re.findall(r"^== (\w+)", out, re.MULTILINE) == ["nodes", "kernels", "formula", "formula"]


def test_explain_writes_kernels_for_other_hardware(report):
    kernels = report("explain model.onnx --arch sm_90 --precision 16 --stage source")["kernels"]
    assert all("sm_90" in kernel["key"] and "assembly" not in kernel for kernel in kernels)


def test_the_fused_graph_leads_from_the_input_to_the_output(jitnet):
    assert jitnet("explain model.onnx --inputs in.npz --stage kernels --graphviz fused.dot")[0] == 0
    text = Path("fused.dot").read_text()
    arrows = {("input0", "kernel0"), ("kernel0", "kernel1"), ("kernel1", "output1")}
    assert set(re.findall(r"(\w+) -> (\w+)", text)) == arrows
    assert r"\nthe \"scores\"" in text and 'label="f32[8,32]"' in text


@needs_gpu
@pytest.mark.parametrize("precision", [32, 16])
def test_the_commands_on_a_gpu(report, precision):
    options = f"model.onnx --inputs in.npz --device {gpu()} --precision {precision}"
    assert report(f"run {options} --check")["check"]["passed"]
    assert report(f"profile {options}")["ms"] > 0
    assert report(f"bench {options} --seconds 0.01")["engines"][0]["median_ms"] > 0


def test_the_cache_is_shown_and_cleared(jitnet, report, monkeypatch):
    monkeypatch.setenv("JITNET_CACHE_DIR", "kernels")
    assert report("cache")["kernels"] == 0
    Path("kernels").mkdir()
    for name in ("a" * 32 + ".kernel", "b" * 32 + ".kernel", "add.kernel"):
        Path("kernels", name).write_text("12345")
    assert report("cache show") == {
        "plans": 0,
        "folder": "kernels",
        "kernels": 2,
        "bytes": 10,
        "cleared": False,
    }
    assert jitnet("cache clear")[1].startswith("Removed 2 kernels")
    assert [path.name for path in Path("kernels").iterdir()] == ["add.kernel"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run model.onnx --precision 8", "bf16"),
        ("run model.onnx --tolerance 0.1", "--check"),
        ("run model.onnx --threads 0", "positive whole number"),
        ("bench model.onnx --seconds nan", "positive number"),
        ("bench model.onnx --onnxruntime", "pip install onnxruntime"),
        ("profile model.onnx --trace absent/trace.json", "no folder absent"),
        ("inspect in.npz", "not an ONNX model"),
        ("explain model.onnx --inputs in.npz --kernel 2", "there are 2"),
        ("explain model.onnx --arch z80", "sm_90"),
        ("explain model.onnx --inputs in.npz --device reference --stage assembly", "no assembly"),
        ("cache burn", "'burn'"),
    ],
)
def test_a_mistake_gets_one_message(jitnet, monkeypatch, line, cause):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, out, err = jitnet(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
