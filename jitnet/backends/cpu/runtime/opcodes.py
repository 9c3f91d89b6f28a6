"""The tables that Python writes and the native runner reads, as positions of 64-bit words."""

LINE = 16
"""Words that two threads write lie this far apart, on separate pairs of cache lines."""

# A frame holds one run's state, and then its slots. TASK is the first that the present launch has
# yet to run, and ZERO is a slot that is always zero.
POOL, PROGRAM, COUNTER, LAUNCHES, FAULT, TIMINGS, CLOCK, _, TASK, FRAME, ZERO, SLOTS = range(12)

# A program starts with where, in bytes from the frame, a kernel's arguments and the threads'
# scratch memory lie, and how much scratch each has. Its instructions follow.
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
"""A launch. After its header: a slot and an offset for each argument, and then for each axis
of its grid, from the fastest, a length, a block size and a number of blocks. Its tasks run in
waves, between which the run may pause."""
FUNCTION, NUMBER, ARGUMENT_COUNT, AXES, TASKS, WAVE, HEADER = range(1, 8)

BOX = 64
"""The words at the start of a thread's scratch that hold the bounds of its task."""

# The pool: how many threads it has, whose run it serves, and the launch that is being shared.
THREADS, OWNER = 0, 1
EPOCH, JOB_FRAME, JOB_STEP = LINE, LINE + 1, LINE + 2
DONE = 2 * LINE
SHARES = 3 * LINE
"""A line for each thread. Its first word has that thread's next task and, below it, the end."""

FINISHED, PAUSED, FAULTED = range(3)
