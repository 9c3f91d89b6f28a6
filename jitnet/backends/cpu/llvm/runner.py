"""The native loop that runs a plan, and the threads' share in it. See `words` for the tables.

Each thread takes tasks from the front of its own share, and then from the back of the others'.
A launch is over when its tasks are, so a thread that never wakes holds nothing up.
"""

from jitnet.backends.cpu.llvm.system import (
    exchange,
    get,
    increase,
    invoke,
    nanoseconds,
    put,
    relax,
)
from jitnet.backends.cpu.runtime import opcodes as w

SLICE = 50_000_000  # nanoseconds between returns to Python, which then handles signals
PATIENCE = 2_000_000  # nanoseconds that an idle thread spins before it sleeps


def perform(frame: int, step: int, task: int, thread: int) -> int:
    """Runs one task: a box of the launch's grid."""
    program = get(frame, w.PROGRAM)
    box = frame + get(program, w.SCRATCH) + thread * get(program, w.SCRATCH_SIZE)
    grid = step + 8 * (w.HEADER + 2 * get(step, w.ARGUMENT_COUNT))
    for axis in range(get(step, w.AXES)):
        length, size, count = get(grid, 3 * axis), get(grid, 3 * axis + 1), get(grid, 3 * axis + 2)
        start = task % count * size
        put(box, 2 * axis, start)
        put(box, 2 * axis + 1, start + size if start + size < length else length)
        task = task // count
    invoke(get(step, w.FUNCTION), frame + get(program, w.ARGUMENTS), box)
    return 0


def work(pool: int, thread: int) -> int:
    """Runs tasks until none is left to claim."""
    threads = get(pool, w.THREADS)
    for turn in range(threads):
        share = w.SHARES + (thread + turn) % threads * w.LINE
        while True:
            seen = get(pool, share)
            front, back = seen >> 32, seen & 0xFFFFFFFF
            if front >= back:
                break
            # The launch cannot end while a claimed task is undone, so it is safe to read only now.
            if exchange(pool, share, seen, seen - 1 if turn else seen + (1 << 32)):
                task = back - 1 if turn else front
                perform(get(pool, w.JOB_FRAME), get(pool, w.JOB_STEP), task, thread)
                increase(pool, w.DONE, 1)
    return 0


def launch(frame: int, step: int, pool: int) -> int:
    """Runs the next wave of a launch's tasks, on the pool if there is one."""
    arguments = frame + get(get(frame, w.PROGRAM), w.ARGUMENTS)
    for n in range(get(step, w.ARGUMENT_COUNT)):
        put(arguments, n, get(frame, get(step, w.HEADER + 2 * n)) + get(step, w.HEADER + 2 * n + 1))
    first = get(frame, w.TASK)
    tasks, following = get(step, w.TASKS) - first, 0
    if tasks > get(step, w.WAVE):
        tasks, following = get(step, w.WAVE), first + get(step, w.WAVE)
    put(frame, w.TASK, following)
    if pool == 0 or tasks == 1:
        for task in range(first, first + tasks):
            perform(frame, step, task, 0)
        return 0
    put(pool, w.JOB_FRAME, frame)
    put(pool, w.JOB_STEP, step)
    put(pool, w.DONE, 0)
    threads = get(pool, w.THREADS)
    for thread in range(threads):
        front, back = first + tasks * thread // threads, first + tasks * (thread + 1) // threads
        put(pool, w.SHARES + thread * w.LINE, (front << 32) + back)
    increase(pool, w.EPOCH, 1)
    work(pool, 0)
    spins = 0
    while get(pool, w.DONE) < tasks:
        spins = spins + 1
        relax(spins)
    return 0


def run(frame: int) -> int:
    """Goes on with a frame's program until it ends, faults, or has used up a slice of time."""
    program, pool, clock = get(frame, w.PROGRAM), get(frame, w.POOL), frame + 8 * w.CLOCK
    if pool != 0 and not exchange(pool, w.OWNER, 0, frame):
        pool = 0  # another run has the threads, so this one works alone
    began = now = nanoseconds(clock)
    status = w.PAUSED
    counter = get(frame, w.COUNTER)
    while now - began < SLICE:
        step = program + 8 * counter
        op, slot, other, number = get(step, 0), get(step, 1), get(step, 2), get(step, 3)
        counter = counter + 4
        if op == w.CALL:
            launch(frame, step, pool)
            ended = 1 if get(frame, w.TASK) == 0 else 0
            length = w.HEADER + 2 * get(step, w.ARGUMENT_COUNT) + 3 * get(step, w.AXES)
            counter = counter - 4 + ended * length
            put(frame, w.LAUNCHES, get(frame, w.LAUNCHES) + ended)
            before, now = now, nanoseconds(clock)
            if get(frame, w.TIMINGS) != 0:
                increase(get(frame, w.TIMINGS), 2 * get(step, w.NUMBER), now - before)
                increase(get(frame, w.TIMINGS), 2 * get(step, w.NUMBER) + 1, ended)
            if get(frame, w.FAULT) != 0:
                counter, status = get(step, w.NUMBER), w.FAULTED
                break
        elif op == w.SET:
            put(frame, slot, get(frame, other) + number)
        elif op == w.FETCH:
            put(frame, slot, get(get(frame, other) + number, 0))
        elif op == w.SWAP:
            number = get(frame, slot)
            put(frame, slot, get(frame, other))
            put(frame, other, number)
        elif op == w.END:
            status = w.FINISHED
            break
        elif get(frame, slot) >= get(frame, other):
            counter, now = number, now + 1  # so that even a loop with no kernel in it pauses
    put(frame, w.COUNTER, counter)
    if pool != 0:
        put(pool, w.OWNER, 0)
    return status


def serve(pool: int, thread: int) -> int:
    """A worker's life between two sleeps."""
    clock = pool + 8 * (w.SHARES + thread * w.LINE + w.LINE // 2)
    seen, spins, busy = get(pool, w.EPOCH) - 1, 0, 0
    while True:
        if get(pool, w.EPOCH) != seen:
            seen = get(pool, w.EPOCH)
            work(pool, thread)
            busy = nanoseconds(clock)
        spins = spins + 1
        relax(spins)
        if spins & 63 == 0 and nanoseconds(clock) - busy > (
            SLICE if get(pool, w.OWNER) else PATIENCE
        ):
            return 0
