"""The code in the README, the docs and the examples runs as it is written.

A page's blocks run in order, in an empty folder: all Python, and the shell lines that call jitnet.
"""

import ast
import importlib.util
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import decoders
import numpy as np
import onnx
import pytest
from devices import in_new_process, normal
from onnx.backend.test import runner
from onnx_texts import parsed_with

import jitnet as jn
from jitnet.cli import main
from jitnet.graph.ops.registry import CONVERTERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
DOWNLOADERS = {"huggingface_hub", "tokenizers", "transformers"}

ENCODER = """encoder (int64[batch, length] input_ids) => (float[batch, length, 4] other) {
    inner = Gather(table, input_ids)
    other = Neg(inner)
}"""
BACKBONE = """backbone (float[batch, 4] images) => (float[batch, 2048] features) {
    features = MatMul(images, weight)
}"""
NAMED_LAYERS = """named (int64[1] ids) => (float[1, 4] y) {
    ["embeddings.words"] x = Gather(table, ids)
    ["/encoder/layer.0/MatMul"] y = MatMul(x, weight)
}"""


def an_encoder():
    onnx.save(parsed_with(ENCODER, table=normal(8, 4)), "model.onnx")
    np.savez("in.npz", input_ids=(ids := np.ones((1, 8), np.int64)))
    return {"ids": ids, "h": normal(1, 8, 4)}


def a_backbone():
    onnx.save(parsed_with(BACKBONE, weight=normal(4, 2048)), "resnet.onnx")
    named = parsed_with(NAMED_LAYERS, table=normal(8, 4), weight=normal(4, 4))
    return {
        "example_images": normal(2, 4),
        "batches": [(normal(2, 4), np.arange(2))],
        "model": jn.load(named, mode="train"),
    }


def a_signal():
    return {"signal": normal(8), "a": normal(5), "b": normal(5)}


def a_decoder():
    return {"model": jn.load(decoders.decoder("genai", layers=1), "reference")}


GIVEN = {
    "command-line.md": an_encoder,
    "complex.md": a_signal,
    "decoding.md": a_decoder,
    "ecosystem.md": an_encoder,
    "exporting.md": a_backbone,
    "fine-tuning.md": a_backbone,
    "models.md": an_encoder,
}
"""What makes the files and the names that a page takes its reader to have."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "load_model_tests", lambda kind: [])  # which takes seconds
    threads = jn.get_threads()
    with mock.patch.dict(CONVERTERS):  # a page may add some
        yield
    jn.set_threads(threads)


def blocks(page):
    """Each fenced block's language and code, behind blank lines that keep its line numbers."""
    text = page.read_text()
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]


def imported(code):
    """The packages that `code` imports."""
    statements = [
        n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    names = (getattr(node, "module", alias.name) for node in statements for alias in node.names)
    return {name.partition(".")[0] for name in names}


def name_of(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_runs(page):
    names = {"__name__": "page", "jn": jn, **GIVEN.get(page.name, dict)()}
    for language, code in blocks(page):
        if language == "sh":
            for line in re.findall(r"^jitnet (.*)", code, re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line
        elif language == "python":
            if "torch" in imported(code) and not importlib.util.find_spec("torch"):
                continue
            if "ort.install()" in code:  # other tests need the real onnxruntime
                in_new_process(code)
            else:
                exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize(
    "example", [x for x in EXAMPLES if not imported(x.read_text()) & DOWNLOADERS], ids=name_of
)
def test_an_example_that_needs_no_download_runs(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(example, run_name="__main__")
    assert capsys.readouterr().out
