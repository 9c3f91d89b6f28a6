"""A process that compiles: a line of JSON in, and a line of JSON out, until its input ends."""

import base64
import json
import sys
import traceback

from jitnet.backends.cpu.native import toolchain
from jitnet.backends.cpu.targets import Target


def main() -> None:
    """Answers each request with the object code, or with what went wrong."""
    for line in sys.stdin:
        source, target = json.loads(line)
        try:
            reply = {
                "code": base64.b64encode(toolchain.object_code(source, Target(*target))).decode()
            }
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), flush=True)
