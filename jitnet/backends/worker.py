"""A compiler process: reads requests from stdin and writes object code to stdout, until EOF."""

import gc
import pickle
import sys

from jitnet.errors import JitnetError


def main() -> None:
    """Answers each request with object code, or with None if the parent should retry it."""
    gc.set_threshold(100_000)  # numba makes many objects, and little garbage
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    while requests.peek(1):  # type: ignore[union-attr]
        toolchain, source = pickle.load(requests)
        try:
            code = toolchain.object_code(source)
        except JitnetError:
            code = None
        pickle.dump(code, replies)
        replies.flush()
