"""The package's layers: imports point down, with no circles and none hidden in functions."""

import ast
import collections
import graphlib
import sys
from pathlib import Path

import jitnet as jn

ROOT = Path(jn.__file__).parent
LAYERS = [
    ("__main__",),
    ("cli",),
    ("", "_api"),  # the public face, which only gathers names
    ("ort",),
    ("graph", "torch"),
    ("nn", "optim", "distributed", "sparse", "testing"),
    ("eager",),
    ("kernels",),
    ("lang",),
    ("runtime",),
    ("backends",),
    ("compiler",),
    ("utils",),
    ("errors",),
]
FOLDERS = {
    "compiler": [
        "pipeline",
        "passes",
        "target",
        "autodiff",
        "normalize",
        "analysis",
        "symbolic",
        "ir",
    ],
    "backends": ["cpu", "codegen"],
    "backends.cpu": [
        "backend",
        "scheduling",
        "llvm",
        "cost_model",
        "runtime",
        "codegen",
        "targets",
    ],
    "backends.cuda": [
        "backend",
        "scheduling",
        "llvm",
        "cost_model",
        "codegen",
        "runtime",
        "targets",
    ],
    "eager": ["ops", "jit", "guards", "base"],
    "graph": [
        "decoding",
        "exporting",
        "loading",
        "model",
        "training",
        "execution",
        "caching",
        "io",
        "ops",
        "ir",
    ],
}
"""Within each package, its parts from the top down."""
MOST_MODULES = 20
OP_LIBRARIES = ("kernels", "graph/ops")
DEPTHS = {place: depth for depth, places in enumerate(LAYERS) for place in places}


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}


def place_of(module):
    return [*module.split("."), ""][1]


def imports(tree):
    """The modules that are imported anywhere under `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (member if member in MODULES else node.module for member in members)


def own_imports(tree):
    return {module for module in imports(tree) if module.partition(".")[0] == "jitnet"}


def test_every_module_has_a_layer():
    assert {place_of(module) for module in MODULES} <= set(DEPTHS)


def test_imports_point_down():
    upward = [
        (module, imported)
        for module, tree in MODULES.items()
        for imported in own_imports(tree)
        if DEPTHS[place_of(imported)] < DEPTHS[place_of(module)]
    ]
    assert not upward


def test_imports_point_down_within_each_package():
    upward = []
    for package, parts in FOLDERS.items():
        depths = {f"jitnet.{package}.{part}.": depth for depth, part in enumerate(parts)}
        placed = {m: d for m in MODULES for part, d in depths.items() if f"{m}.".startswith(part)}
        upward += [
            (module, imported)
            for module, depth in placed.items()
            for imported in own_imports(MODULES[module])
            if placed.get(imported, depth) < depth
        ]
    assert not upward


def test_a_folder_is_small_enough_to_read():
    sizes = collections.Counter(str(path.parent.relative_to(ROOT)) for path in ROOT.rglob("*.py"))
    assert all(n <= MOST_MODULES for folder, n in sizes.items() if folder not in OP_LIBRARIES)


def test_imports_form_no_circle():
    graph = {module: own_imports(tree) for module, tree in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_no_function_hides_an_import_of_the_package():
    hidden = [
        (module, node.name)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and own_imports(node)
    ]
    assert not hidden


def test_kernels_know_only_the_language():
    allowed = {"jitnet.lang", "jitnet.errors", "numpy", "numpy.typing"}
    foreign = [
        (module, imported)
        for module, tree in MODULES.items()
        if place_of(module) == "kernels"
        for imported in imports(tree)
        if imported not in allowed
        and not imported.startswith("jitnet.kernels")
        and imported.partition(".")[0] not in sys.stdlib_module_names
    ]
    assert not foreign


def test_only_backends_know_numba_and_only_the_front_knows_onnx():
    owners = {"numba": {"backends"}, "llvmlite": {"backends"}, "onnx": {"graph", "cli"}}
    owners |= {"onnxruntime": {"cli"}, "torch": {"torch", "ort"}}
    strays = [
        (module, imported)
        for module, tree in MODULES.items()
        for imported in imports(tree)
        if place_of(module) not in owners.get(imported.partition(".")[0], DEPTHS)
    ]
    assert not strays


def test_no_module_shares_a_public_functions_name():
    assert not {place_of(module) for module in MODULES} & {
        name for name in jn.__all__ if callable(getattr(jn, name))
    }
