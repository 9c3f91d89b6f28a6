"""The code in the README, the docs and the examples runs as it is written, and gives right results.

A page's blocks run in order, in an empty folder: all Python, and the shell lines that call jitnet.
Each section's result is checked by its own asserts, by the comment after a `print`, which must be
its output, or by a function in `documented_results.py`.
"""

import ast
import contextlib
import importlib.util
import io
import re
import runpy
import shlex
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import documented_results
import numpy as np
import pytest
from devices import in_new_process
from onnx.backend.test import runner

import jitnet as jn
from jitnet.cli import main
from jitnet.graph.ops.registry import CONVERTERS

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
DOWNLOADERS = {"huggingface_hub", "tokenizers", "transformers"}

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
COMMAND = re.compile(r"^(?:RUN )?jitnet (.*)", re.MULTILINE)
PRINTED = re.compile(r"^print\(.*\)  # (.*)", re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    """Behind blank lines, which keep the page's line numbers."""

    @property
    def needs_torch(self):
        return self.language == "python" and "torch" in imported(self.code)

    @property
    def has_a_result(self):
        """Whether it does more than define and import."""
        if self.language != "python":
            return self.language == "json" or bool(COMMAND.search(self.code))
        definitions = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
        return not all(isinstance(node, definitions) for node in ast.parse(self.code).body)

    @property
    def checks_itself(self):
        asserts = re.search(r"^(assert |\w+\.testing\.(assert|check)_)", self.code, re.MULTILINE)
        return bool(asserts or PRINTED.search(self.code))


def without_blocks(page):
    """The page's text, with as many spaces in place of each block."""
    return FENCED.sub(lambda found: " " * len(found[0]), page.read_text())


def sections(page):
    """The page's blocks, by the heading above them."""
    text, prose, found = page.read_text(), without_blocks(page), {}
    for block in FENCED.finditer(text):
        code = "\n" * text.count("\n", 0, block.start(2)) + block[2]
        heading = HEADING.findall(prose, 0, block.start())[-1]
        found.setdefault(heading, []).append(Block(block[1], code))
    return found


def imported(code):
    """The packages that `code` imports."""
    statements = [
        n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    names = (getattr(node, "module", alias.name) for node in statements for alias in node.names)
    return {name.partition(".")[0] for name in names}


def name_of(path):
    return str(path.relative_to(ROOT))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "load_model_tests", documented_results.onnx_cases)
    threads = jn.get_threads()
    with mock.patch.dict(CONVERTERS):  # a page may add some
        yield
    jn.set_threads(threads)


def run_python(code, page, names):
    """Runs each statement, and holds a `print` to the comment after it."""
    for statement in ast.parse(code).body:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(ast.Module([statement], []), page, "exec"), names)
        print(output.getvalue(), end="")
        if promised := PRINTED.match(code.splitlines()[statement.lineno - 1]):
            assert output.getvalue().strip() == promised[1], f"{page}:{statement.lineno}"


def run_block(block, page, names):
    if block.language == "json":
        Path("model.json").write_text(block.code)
    elif block.language != "python":
        for line in COMMAND.findall(block.code):
            assert main(shlex.split(line, comments=True)) == 0, line
    elif "ort.install()" in block.code:  # other tests need the real onnxruntime
        in_new_process(block.code)
    else:
        run_python(block.code, page, names)


def run_page(page, with_torch):
    given = documented_results.GIVEN.get(name_of(page), dict)()
    names = {"__name__": "page", **given}
    for heading, blocks in sections(page).items():
        chosen = [block for block in blocks if with_torch or not block.needs_torch]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for block in chosen:
                run_block(block, page, names)
        for check, needs_torch in documented_results.CHECKS.get((name_of(page), heading), ()):
            if with_torch or not needs_torch:
                check(types.SimpleNamespace(**names, printed=output.getvalue()))


WITH_CODE = [page for page in PAGES if sections(page)]
WITH_TORCH = [x for x in PAGES if any(b.needs_torch for s in sections(x).values() for b in s)]


@pytest.mark.parametrize("page", WITH_CODE, ids=name_of)
def test_a_page_runs(page):
    run_page(page, with_torch=False)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="`make torch` runs it")
@pytest.mark.parametrize("page", WITH_TORCH, ids=name_of)
def test_a_page_runs_with_torch(page):
    run_page(page, with_torch=True)


def test_every_example_is_checked():
    found = {(name_of(x), heading): s for x in PAGES for heading, s in sections(x).items()}
    assert documented_results.CHECKS.keys() <= found.keys()
    assert not [
        section
        for section, blocks in found.items()
        if any(block.has_a_result for block in blocks)
        and not any(block.checks_itself for block in blocks)
        and section not in documented_results.CHECKS
    ]


def test_a_wrong_comment_after_a_print_fails():
    run_python("print(1 + 1)  # 2", "page", {})
    with pytest.raises(AssertionError, match="page:2"):
        run_python("x = 1\nprint(x + 1)  # 3", "page", {})


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = HEADING.findall(without_blocks(page))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in PAGES if page.stem != "README" and name_of(page) not in readme]


def test_only_one_example_needs_no_download():
    """Another would need a test of its result, like the next."""
    offline = [x.name for x in EXAMPLES if not imported(x.read_text()) & DOWNLOADERS]
    assert offline == ["data_parallel.py"]


def test_the_data_parallel_example_fits_its_curve(capsys):
    runpy.run_path(ROOT / "examples" / "data_parallel.py", run_name="__main__")
    losses = [float(x) for x in re.findall(r"loss (.*)", capsys.readouterr().out)]
    x = np.linspace(-3, 3, 1000)
    best_line = np.polyval(np.polyfit(x, np.sin(x), 1), x)
    assert len(losses) == 4
    assert losses[-1] < min(losses[0], np.mean((best_line - np.sin(x)) ** 2) / 10)
