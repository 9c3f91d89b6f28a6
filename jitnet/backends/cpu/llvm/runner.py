"""The plan runner: a bytecode interpreter and a work-stealing scheduler, compiled by numba.

`runtime.opcodes` describes the bytecode. A thread takes tasks from the front of its own queue, and
then steals from the back of the others'. A launch ends when its tasks are done, so it never waits
for a thread that is asleep.
"""

from jitnet.backends.cpu.llvm.system import cas, get, increase, invoke, nanoseconds, put, relax
from jitnet.backends.cpu.runtime import opcodes as bc

SLICE = 50_000_000  # nanoseconds between returns to Python, which then handles signals
SPIN_TIME = 2_000_000  # nanoseconds that an idle thread spins before it sleeps


def perform(frame: int, step: int, task: int, thread: int) -> int:
    """Runs one task, which is one block of the launch's grid."""
    program = get(frame, bc.PROGRAM)
    bounds = frame + get(program, bc.SCRATCH) + thread * get(program, bc.SCRATCH_SIZE)
    grid = step + 8 * (bc.HEADER + 2 * get(step, bc.ARGUMENT_COUNT))
    for axis in range(get(step, bc.AXES)):
        length, size, count = get(grid, 3 * axis), get(grid, 3 * axis + 1), get(grid, 3 * axis + 2)
        start = task % count * size
        put(bounds, 2 * axis, start)
        put(bounds, 2 * axis + 1, start + size if start + size < length else length)
        task = task // count
    invoke(get(step, bc.FUNCTION), frame + get(program, bc.ARGUMENTS), bounds)
    return 0


def work(pool: int, thread: int) -> int:
    """Runs tasks until none is left to claim."""
    threads = get(pool, bc.THREADS)
    for victim in range(threads):
        queue = bc.QUEUES + (thread + victim) % threads * bc.PADDING
        while True:
            seen = get(pool, queue)
            front, back = seen >> 32, seen & 0xFFFFFFFF
            if front >= back:
                break
            # Only a claimed task keeps the launch from ending, so read the launch after the claim.
            if cas(pool, queue, seen, seen - 1 if victim else seen + (1 << 32)):
                task = back - 1 if victim else front
                perform(get(pool, bc.JOB_FRAME), get(pool, bc.JOB_STEP), task, thread)
                increase(pool, bc.DONE, 1)
    return 0


def launch(frame: int, step: int, pool: int) -> int:
    """Runs the next time slice of a launch's tasks, on the pool if there is one."""
    args = frame + get(get(frame, bc.PROGRAM), bc.ARGUMENTS)
    for n in range(get(step, bc.ARGUMENT_COUNT)):
        put(args, n, get(frame, get(step, bc.HEADER + 2 * n)) + get(step, bc.HEADER + 2 * n + 1))
    first = get(frame, bc.TASK)
    tasks, resume = get(step, bc.TASKS) - first, 0
    if tasks > get(step, bc.PER_SLICE):
        tasks, resume = get(step, bc.PER_SLICE), first + get(step, bc.PER_SLICE)
    put(frame, bc.TASK, resume)
    if pool == 0 or tasks == 1:
        for task in range(first, first + tasks):
            perform(frame, step, task, 0)
        return 0
    put(pool, bc.JOB_FRAME, frame)
    put(pool, bc.JOB_STEP, step)
    put(pool, bc.DONE, 0)
    threads = get(pool, bc.THREADS)
    for thread in range(threads):
        front, back = first + tasks * thread // threads, first + tasks * (thread + 1) // threads
        put(pool, bc.QUEUES + thread * bc.PADDING, (front << 32) + back)
    increase(pool, bc.EPOCH, 1)
    work(pool, 0)
    spins = 0
    while get(pool, bc.DONE) < tasks:
        spins = spins + 1
        relax(spins)
    return 0


def run(frame: int) -> int:
    """Interprets the frame's program until it ends, fails a check, or uses up its time slice."""
    program, pool, clock = get(frame, bc.PROGRAM), get(frame, bc.POOL), frame + 8 * bc.CLOCK
    if pool != 0 and not cas(pool, bc.OWNER, 0, frame):
        pool = 0  # another run has the threads, so this one works alone
    began = now = nanoseconds(clock)
    status = bc.PAUSED
    counter = get(frame, bc.COUNTER)
    while now - began < SLICE:
        step = program + 8 * counter
        op, slot, other, number = get(step, 0), get(step, 1), get(step, 2), get(step, 3)
        counter = counter + 4
        if op == bc.CALL:
            launch(frame, step, pool)
            ended = 1 if get(frame, bc.TASK) == 0 else 0
            length = bc.HEADER + 2 * get(step, bc.ARGUMENT_COUNT) + 3 * get(step, bc.AXES)
            counter = counter - 4 + ended * length
            put(frame, bc.LAUNCHES, get(frame, bc.LAUNCHES) + ended)
            before, now = now, nanoseconds(clock)
            if get(frame, bc.TIMINGS) != 0:
                increase(get(frame, bc.TIMINGS), 2 * get(step, bc.NUMBER), now - before)
                increase(get(frame, bc.TIMINGS), 2 * get(step, bc.NUMBER) + 1, ended)
            if get(frame, bc.ERROR) != 0:
                counter, status = get(step, bc.NUMBER), bc.FAILED
                break
        elif op == bc.SET:
            put(frame, slot, get(frame, other) + number)
        elif op == bc.FETCH:
            put(frame, slot, get(get(frame, other) + number, 0))
        elif op == bc.SWAP:
            number = get(frame, slot)
            put(frame, slot, get(frame, other))
            put(frame, other, number)
        elif op == bc.END:
            status = bc.FINISHED
            break
        elif get(frame, slot) >= get(frame, other):
            counter, now = number, now + 1  # so that even a loop with no kernel in it pauses
    put(frame, bc.COUNTER, counter)
    if pool != 0:
        put(pool, bc.OWNER, 0)
    return status


def serve(pool: int, thread: int) -> int:
    """A worker thread's loop. It returns, to sleep, after spinning idle for a while."""
    clock = pool + 8 * (bc.QUEUES + thread * bc.PADDING + bc.PADDING // 2)
    seen, spins, busy = get(pool, bc.EPOCH) - 1, 0, 0
    while True:
        if get(pool, bc.EPOCH) != seen:
            seen = get(pool, bc.EPOCH)
            work(pool, thread)
            busy = nanoseconds(clock)
        spins = spins + 1
        relax(spins)
        if spins & 63 == 0:
            idle = nanoseconds(clock) - busy
            if idle > (SLICE if get(pool, bc.OWNER) else SPIN_TIME):
                return 0
