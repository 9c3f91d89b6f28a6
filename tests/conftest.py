"""Settings that all tests share. This folder is on `sys.path`, for the shared helpers."""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

if "JITNET_CACHE_DIR" not in os.environ:  # a test run neither reads nor fills the user's cache
    _CACHE = tempfile.TemporaryDirectory(prefix="jitnet-tests-")
    os.environ["JITNET_CACHE_DIR"] = _CACHE.name
