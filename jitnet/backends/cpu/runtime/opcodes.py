"""The plan runner's bytecode and data structures. Offsets count 64-bit words."""

PADDING = 16
"""The distance between words that different threads write, which avoids false sharing."""

# A frame holds one run's state, and then its slots. TASK is the next task of the current launch,
# and ZERO is a slot that is always zero.
POOL, PROGRAM, COUNTER, LAUNCHES, ERROR, TIMINGS, CLOCK, _, TASK, FRAME, ZERO, SLOTS = range(12)

# A program's header: the byte offsets, from the frame, of the kernel arguments and of the threads'
# scratch, and the bytes of scratch per thread. Instructions start at FIRST.
ARGUMENTS, SCRATCH, SCRATCH_SIZE, FIRST = range(4)

END = 0
SET = 1
"""`SET, slot, from, offset`: slot = from + offset."""
FETCH = 2
"""`FETCH, slot, from, offset`: slot = the word at from + offset."""
SWAP = 3
"""`SWAP, slot, other, 0`."""
BRANCH = 4
"""`BRANCH, slot, other, target`: go to target unless slot < other."""
CALL = 5
"""A launch. Its header is followed by (slot, offset) for each argument, and then by (length, block
size, blocks) for each grid axis, fastest first. The run may pause after every PER_SLICE tasks.
"""
FUNCTION, NUMBER, ARGUMENT_COUNT, AXES, TASKS, PER_SLICE, HEADER = range(1, 8)

BOUNDS = 64
"""The number of words at the start of a thread's scratch that hold its task's bounds."""

# The thread pool: its size, the frame that owns it, and the launch that is running.
THREADS, OWNER = 0, 1
EPOCH, JOB_FRAME, JOB_STEP = PADDING, PADDING + 1, PADDING + 2
DONE = 2 * PADDING
QUEUES = 3 * PADDING
"""One per thread, PADDING apart: the next task in a word's high 32 bits, the end in the low."""

FINISHED, PAUSED, FAILED = range(3)
