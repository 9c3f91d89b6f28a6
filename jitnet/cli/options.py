"""The subcommands and their options."""

from __future__ import annotations

import argparse
import importlib
import re
from pathlib import Path
from typing import Any, NoReturn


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


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--inputs",
        type=Path,
        metavar="IN.npz",
        help="an array for each input, by name (default: seeded random ones)",
    )
    source.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="the shape of a random input; may be repeated "
        "(default: a dynamic axis is 1 if it is the first, and otherwise 32)",
    )
    _add_device(parser)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="where to run (default: cpu)")


def build_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    parser = _Parser(prog="jitnet", description="Runs ONNX models on kernels generated for them.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    run = command("run", "run a model once, and list or save its outputs")
    _add_model_options(run)
    run.add_argument("--output", type=Path, metavar="OUT.npz", help="where to save the outputs")
    _add_device(command("demo", "define an op, show its kernel, and run and train a network"))
    return parser
