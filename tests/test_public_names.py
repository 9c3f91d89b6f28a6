"""The names, parameters and flags that the user docs show are those in `public_names.txt`.

Changing or removing a line needs an upgrade step in the changelog. Members that no user page
mentions are not pinned. `python tests/test_public_names.py` rewrites the file.
"""

import argparse
import importlib
import importlib.metadata
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jitnet as jn
import jitnet.lang as jl
from jitnet.cli.options import build_parser
from jitnet.eager.jit.dispatch import Op
from jitnet.eager.jit.explain import KernelInfo
from jitnet.runtime.memory_stats import Memory
from jitnet.runtime.profiling import KernelTime, Profile
from jitnet.runtime.stats import Stats

PINNED = Path(__file__).with_name("public_names.txt")
INTERNAL_PAGES = {"architecture.md", "schedules.md"}
PAGES = [x for x in PINNED.parents[1].glob("docs/**/*.md") if x.name not in INTERNAL_PAGES]
CODE = " ".join(code for page in PAGES for code in re.findall(r"`+([^`]+)`+", page.read_text()))
"""All the code, inline or in blocks, of the user docs."""
WORDS = set(re.findall(r"\w+", CODE))
MODULES = ["", ".lang", ".nn", ".nn.init", ".optim", ".optim.lr_scheduler", ".distributed"]
MODULES += [".testing", ".graph", ".graph.backend", ".sparse", ".ort"]
SPECIAL = {"__call__", "__getitem__", "__array__", "__dlpack__", "__cuda_array_interface__"}
RESULTS = {
    "jitnet.op()": Op,
    "jitnet.explain()[]": KernelInfo,
    "jitnet.stats()": Stats,
    "jitnet.memory()": Memory,
    "jitnet.profile()": Profile,
    "jitnet.profile().kernels[]": KernelTime,
}
"""The classes that have no public name, by the call that gives one."""
MADE_BY_JITNET = {jn.Tensor, jn.Model, jl.Scalar, jl.Size, jl.Value, *RESULTS.values()}
MADE_BY_JITNET |= {jn.graph.Node, jn.graph.Subgraph, jn.graph.TensorInfo, jn.sparse.SparseTensor}
MADE_BY_JITNET |= {jn.ort.ModelMetadata, jn.ort.NodeArg, jn.ort.OrtDevice, jn.ort.OrtValue}
"""Their constructors are not public."""


def spelled(function):
    """The parameters, without their types, and with only the defaults that are plain data."""

    def bare(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or "<" not in repr(default)
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)

    try:
        parameters = map(bare, inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ""
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("jitnet")


def constructor(kind):
    """Releases of Python disagree on which method gives a class its signature."""
    own = (vars(base) for base in kind.__mro__ if is_ours(base))
    methods = (x[name] for x in own for name in ("__init__", "_fields") if name in x)
    method = next(methods, None)
    return f"({', '.join(method)})" if isinstance(method, tuple) else spelled(method)


def is_documented(kind, member):
    """A layer's or schedule's settings are documented as parameters, and seldom as attributes."""
    is_setting = member in getattr(kind, "__dataclass_fields__", ())
    if is_setting and issubclass(kind, jn.nn.Module | jn.optim.lr_scheduler.LRScheduler):
        return f"{kind.__name__}.{member}" in CODE
    if (kind, member) == (KernelInfo, "reads"):  # the docs show only `Node.reads`
        return False
    return member in SPECIAL or (member in WORDS and not member.startswith("_"))


def described(name, thing, known):
    if not (inspect.isclass(thing) and is_ours(thing)):
        yield name + spelled(thing) * inspect.isfunction(thing)
        return
    inherited = [base for base in thing.__mro__[1:] if base in known]
    bases = [b.__name__ for b in thing.__mro__[1:] if b in known or b.__name__.endswith("Error")]
    parameters = "" if thing in MADE_BY_JITNET else constructor(thing)
    yield f"{name}{parameters}: {', '.join(bases)}".rstrip(": ")
    members = {m for base in thing.__mro__ if is_ours(base) for m in vars(base)}
    members.update(vars(thing).get("__dataclass_fields__", ()))
    for member in sorted(members):
        value = inspect.getattr_static(thing, member, None)
        is_new = not any(inspect.getattr_static(base, member, ...) is value for base in inherited)
        if is_new and is_documented(thing, member):
            yield f"{name}.{member}{spelled(getattr(thing, member, None))}"


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from flags(f"{name} {command}", inner)
        elif action.dest != "help":
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}"


def exported():
    modules = [importlib.import_module(jn.__name__ + name) for name in MODULES]
    things = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    aliases = {f"jitnet.graph.{name}" for name in jn.__all__}  # the docs show `jn.load` alone
    aliases |= {f"jitnet.ort.{name}" for name in jn.__all__}
    return {name: thing for name, thing in things.items() if name not in aliases}


def public_names():
    things = exported() | RESULTS
    known = {thing for thing in things.values() if inspect.isclass(thing) and is_ours(thing)}
    lines = [line for name in sorted(things) for line in described(name, things[name], known)]
    return [*lines, *flags("jitnet", build_parser())]


def test_the_public_names_are_those_pinned():
    assert public_names() == PINNED.read_text().splitlines()


def test_each_export_has_help_and_is_in_the_docs():
    families = {re.sub(r"[123]d$", "", word) for word in WORDS}
    last = {name: re.sub(r"[123]d$", "", name.rpartition(".")[2]) for name in exported()}
    assert not [name for name, word in last.items() if word not in families]
    assert not [name for name, thing in exported().items() if not thing.__doc__]


def test_each_flag_is_in_the_docs():
    options = re.findall(r"--[\w-]+", " ".join(flags("jitnet", build_parser())))
    assert set(options) <= set(re.findall(r"--[\w-]+", CODE))


def test_completion_offers_what_is_imported_late():
    assert set(jn.__all__) <= set(dir(jn))


def test_the_version_is_that_of_the_installed_package(tmp_path, monkeypatch):
    (folder := tmp_path / "jitnet-1.2.3.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: jitnet\nVersion: 1.2.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert jn.__version__ == "1.2.3"


def test_a_source_tree_has_a_version_too(monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    assert jn.__version__ == "0+unknown"


def test_importing_reads_no_metadata():
    code = "import sys, jitnet; assert 'importlib.metadata' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_names()) + "\n")
