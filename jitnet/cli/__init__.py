"""The command line.

Each subcommand is the module of its name. Its `execute` returns True if a check has failed.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from jitnet.cli.options import build_parser
from jitnet.errors import CompileError, JitnetError

_FAILURE, _USAGE_ERROR, _SIGNALLED = 1, 2, 128


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the subcommand that `arguments` name, and returns the exit status."""
    options = build_parser().parse_args(arguments)
    try:
        # Import lazily, so that a subcommand loads only what it needs.
        failed = importlib.import_module(f"jitnet.cli.{options.command}").execute(options)
        sys.stdout.flush()
    except JitnetError as error:
        print(f"jitnet: error: {error}", file=sys.stderr)
        return _FAILURE if isinstance(error, CompileError) else _USAGE_ERROR
    except MemoryError as error:
        print(f"jitnet: error: out of memory. {error}".rstrip(), file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:  # the reader has left, as `head` does; Python flushes again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    return _FAILURE if failed else 0
