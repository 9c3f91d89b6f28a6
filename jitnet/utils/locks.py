"""The process-wide locks. A thread that holds one may take only those listed after it.

A call whose plan is compiled takes only the short ones, so it never waits for a compiler.
"""

import logging  # noqa: F401 (a fork must take its lock after ours, and so it registers first)
import os
import threading

STATE = threading.RLock()
"""Short: makes a group of writes to Variables atomic."""
TRACE = threading.RLock()
"""Long: held while a function is traced and lowered, which may touch the user's objects."""
COMPILE = threading.RLock()
"""Long: held while numba and LLVM run."""
RECORD = threading.RLock()
"""Short: held while the plan cache's index is changed and written."""
LOAD = threading.RLock()
"""Short: held while object code is loaded."""
BIND = threading.RLock()
"""Short: held while a plan's buffers are assigned, or memory is exported."""
INTERN = threading.RLock()
"""Short: guards the table of hash-consed expressions."""

# A child that was forked while another thread held one would wait for it forever. The handlers
# that run before a fork are called in reverse order.
for _lock in (INTERN, BIND, LOAD, RECORD, COMPILE, TRACE, STATE):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
