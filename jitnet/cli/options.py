"""The subcommands and their options."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

STAGES = ("nodes", "kernels", "formula", "source", "assembly")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jitnet: error: {message} (see `{self.prog} --help`)\n")


class _Version(argparse.Action):
    """Looks the version up only when asked, since `importlib.metadata` is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        metadata = importlib.import_module("importlib.metadata")
        try:
            print("jitnet", metadata.version("jitnet"))
        except metadata.PackageNotFoundError:
            print("jitnet (a source tree that is not installed)")
        parser.exit()


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]+(x[0-9]+)*)?", sizes):
        raise argparse.ArgumentTypeError(f"expected the form image=1x3x224x224, not {text!r}")
    return name, tuple(int(size) for size in sizes.split("x") if size)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < kind(text) < math.inf:
                return kind(text)
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"expected a positive {noun}, not {text!r}")

    return parse


def _precision(text: str) -> int | str:
    return int(text) if text in ("32", "16") else text


_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"type": Path, "metavar": "MODEL", "help": "an ONNX file"},
    "--inputs": {
        "type": Path,
        "metavar": "IN.npz",
        "help": "an array for each input, by name (default: seeded random ones)",
    },
    "--shape": {
        "type": _named_shape,
        "action": "append",
        "default": [],
        "metavar": "NAME=1x3x224x224",
        "help": "the shape of a random input; may be repeated "
        "(default: a dynamic axis is 1 if it is the first, and otherwise 32)",
    },
    "--device": {"default": "cpu", "help": "where to run (default: cpu)"},
    "--precision": {
        "type": _precision,
        "choices": (32, 16, "bf16", "tf32"),
        "default": 32,
        "help": "the operand type of matmuls and convolutions (default: 32)",
    },
    "--threads": {"type": _positive(int), "metavar": "N", "help": "(default: one a core)"},
    "--json": {"action": "store_true", "help": "print JSON instead of text"},
    "--output": {"type": Path, "metavar": "OUT.npz", "help": "where to save the outputs"},
    "--check": {
        "action": "store_true",
        "help": "compare with an unoptimized run in numpy, and name the first tensor that differs",
    },
    "--tolerance": {
        "type": _positive(float),
        "metavar": "X",
        "help": "the error by norm that --check allows (default: 1e-4 in float32)",
    },
    "--seconds": {
        "type": _positive(float),
        "default": 2.0,
        "metavar": "S",
        "help": "how long to time each engine (default: 2)",
    },
    "--onnxruntime": {"action": "store_true", "help": "time onnxruntime beside jitnet"},
    "--runs": {
        "type": _positive(int),
        "default": 10,
        "metavar": "N",
        "help": "how many runs to time (default: 10)",
    },
    "--top": {"type": _positive(int), "metavar": "N", "help": "list the slowest N kernels only"},
    "--trace": {"type": Path, "metavar": "OUT.json", "help": "write a Chrome trace"},
    "--stage": {
        "choices": STAGES,
        "action": "append",
        "help": "print this stage only; may be repeated",
    },
    "--kernel": {"type": int, "metavar": "N", "help": "print this kernel only"},
    "--arch": {"help": "write kernels for other hardware, such as avx512, neon or sm_90"},
    "--graphviz": {"type": Path, "metavar": "OUT.dot", "help": "write the fused graph"},
    "--cache": {
        "type": Path,
        "metavar": "DIR",
        "help": "the folder to fill, for use as JITNET_CACHE_DIR (default: the usual cache)",
    },
    "--max-length": {
        "type": _positive(int),
        "metavar": "N",
        "help": "compile it for a jn.Decoder of this max_length",
    },
    "action": {"nargs": "?", "choices": ("show", "clear"), "default": "show"},
}

_RUNNING = "model --inputs --shape --device --precision --threads --json"
_COMMANDS = {
    "run": (
        "run a model once, and list or save its outputs",
        f"{_RUNNING} --output --check --tolerance",
    ),
    "bench": ("time a model", f"{_RUNNING} --seconds --onnxruntime"),
    "profile": ("rank a model's kernels by their time", f"{_RUNNING} --runs --top --trace"),
    "inspect": ("list a model's inputs, outputs, operators and parameters", "model --json"),
    "explain": (
        "print each stage from a model's nodes to its assembly",
        f"{_RUNNING} --stage --kernel --arch --graphviz",
    ),
    "compile": (
        "save a model's plans, so that later processes neither trace nor compile",
        "model --cache --arch --inputs --shape --max-length --device --precision --json",
    ),
    "cache": ("show or clear the kernels and plans that are kept on disk", "action --json"),
    "demo": ("define an op, show its kernel, and run and train a network", "--device"),
}


def build_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    parser = _Parser(prog="jitnet", description="Runs ONNX models on kernels generated for them.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, options) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        source = command.add_mutually_exclusive_group() if "--shape" in options else command
        for option in options.split():
            owner = source if option in ("--inputs", "--shape") else command
            owner.add_argument(option, **_OPTIONS[option])
    return parser
