/* Runs a GPU kernel that was compiled for the host: its threads are coroutines, one block at a time.

   It is strict where a GPU forgives. Shared memory starts as NaNs, its bounds and alignment are
   checked, and an asynchronous copy spoils its target at once and lands as late as it may. */

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { THREADS = 1024, STACK = 1 << 18, BASE = 1024, COPIES = 256 };
enum {
    WARP_BARRIER, INIT_MBAR, ARRIVE, EXPECT, AWAIT, REPLACE, PUBLISH, TMA, SM_ID, CLAIM, FREE,
    THREAD, BLOCK, BARRIER, SHUFFLE, BALLOT, READ, WRITE, FETCH_ADD, COPY, COMMIT, WAIT, LDMATRIX,
    ROUND, EXP2, LOG2, MMA, WGMMA, KEEP
};

typedef struct { uint32_t target, group, size; const char *source; } Copy;
typedef struct { int arrived, phase; } Barrier;
typedef struct {
    jmp_buf place;
    int started, finished, groups, first, last;
    Copy copies[COPIES];
    uint64_t offered[64];
} Thread;

static Thread threads[THREADS];
static Barrier warps[THREADS / 32], whole;
static jmp_buf scheduler;
static char memory[228 << 10];
static int self, block, count, shared_bytes, progress;
static void (*kernel)(const int64_t *);
static const int64_t *arguments;

static void require(int holds, const char *what) {
    if (!holds) fprintf(stderr, "emulated GPU, block %d, thread %d: %s\n", block, self, what), abort();
}

static void yield(void) {
    if (!_setjmp(threads[self].place)) _longjmp(scheduler, 1);
}

static void meet(Barrier *barrier, int members) {
    int phase = barrier->phase;
    progress = 1;
    if (++barrier->arrived == members) barrier->arrived = 0, barrier->phase++;
    while (barrier->phase == phase) yield();
}

static char *shared(uint32_t address, uint32_t size) {
    require(address >= BASE && address - BASE + size <= (uint32_t)shared_bytes, "outside shared memory");
    require(address % size == 0, "unaligned in shared memory");
    return memory + address - BASE;
}

enum { BYTES = 4, A_UNSIGNED = 1, B_UNSIGNED = 2 };

static int per_word(int kind) { return kind & BYTES ? 4 : kind ? 2 : 1; }

/* The kind of B's elements, as `element` takes it. */
static int of_b(int kind) { return kind & BYTES ? BYTES | (kind & B_UNSIGNED) >> 1 : kind; }

/* Element n of a word of float32 (kind 0), float16 (1), bfloat16 (2) or BYTES. */
static float element(uint32_t word, int n, int kind) {
    if (kind & BYTES) return kind & A_UNSIGNED ? (uint8_t)(word >> 8 * n) : (int8_t)(word >> 8 * n);
    union { uint32_t bits; float value; } x = {word};
    uint32_t half = word >> 16 * n & 0xFFFF;
    if (kind == 2) x.bits = half << 16;
    if (kind == 1) {
        x.bits = (half & 0x7FFF) << 13;
        x.value *= 0x1p112f;
        x.bits |= ((half & 0x7C00) == 0x7C00) * 0x7F800000u | (half & 0x8000) << 16;
    }
    return x.value;
}

static uint32_t to_tf32(uint32_t bits) { return (bits & 0x7F800000) == 0x7F800000 ? bits : (bits + 0x1000) & ~0x1FFFu; }

static void add(uint64_t *acc, float term, int kind) {
    float total = element(*acc, 0, 0) + term;
    if (kind & BYTES) *acc = (uint32_t)(*acc + (int32_t)term);
    else memcpy(acc, &total, 4);
}

static uint32_t offered(int lane, int n) { return threads[(self & ~31) + lane].offered[n]; }

static void ldmatrix(int offset, int transposed, uint64_t *out) {
    int row = self % 32 / 4, pair = self % 4;
    for (int m = 0; m < 4; m++) {
        uint16_t elements[2];
        for (int n = 0; n < 2; n++) {
            uint16_t *line = (uint16_t *)shared(offered(8 * m + (transposed ? 2 * pair + n : row), 0) + offset, 16);
            elements[n] = line[transposed ? row : 2 * pair + n];
        }
        out[m] = elements[0] | (uint32_t)elements[1] << 16;
    }
}

static void mma(int kind, uint64_t *acc) {
    for (int n = 0; n < 4; n++) {
        int row = self % 32 / 4, column = self % 4 * 2 + n % 2;
        for (int k = 0; k < 8; k++)
            for (int part = 0; part < per_word(kind); part++)
                add(acc + n, element(offered(4 * row + k % 4, 4 + n / 2 + k / 4 * 2), part, kind) *
                             element(offered(4 * column + k % 4, 8 + k / 4), part, of_b(kind)), kind);
    }
}

static float described(uint64_t descriptor, int own, int k, int transposed, int kind) {
    uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
    uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4, size = 4 / per_word(kind), word;
    uint32_t address = transposed ? start + own / 64 * leading + own % 64 * 2 + k / 8 * stride + k % 8 * 128
                              : start + own / 8 * stride + own % 8 * 128 + k * size;
    char *place = shared(address ^ (address >> 7 & 7) << 4, size);
    word = size == 1 ? *(uint8_t *)place : size == 2 ? *(uint16_t *)place : *(uint32_t *)place & ~0x1FFFu;
    return element(word, 0, kind);
}

enum { A_TRANSPOSED = 1, B_TRANSPOSED = 2, IN_REGISTERS = 32, FRESH = 64 };

static void wgmma(int flags, int held, int count, const uint64_t *operands, uint64_t *acc) {
    int row = self % 128 / 32 * 16 + self % 32 / 4, kind = flags >> 2 & 7, each = flags & IN_REGISTERS ? 5 : 2;
    if (flags & FRESH) memset(acc, 0, 8 * held);
    for (int at = 0; at < count; at += each)
        for (int k = 0; k < 8 * per_word(kind); k++) {
            float a[2];
            for (int n = 0; n < 2; n++)
                a[n] = flags & IN_REGISTERS
                              ? element(offered(self % 32 / 4 * 4 + k % 8 / 2, at + n + k / 8 * 2), k % 2, kind)
                              : described(operands[at], row + 8 * n, k, flags & A_TRANSPOSED, kind);
            for (int n = 0; n < held; n += n % 2 ? 3 : 1) {
                int column = n / 4 * 8 + self % 4 * 2 + n % 2;
                float b = described(operands[at + each - 1], column, k, flags & B_TRANSPOSED, of_b(kind));
                add(acc + n, a[0] * b, kind), add(acc + n + 2, a[1] * b, kind);
            }
        }
}

/* TMA. An mbarrier and a tensor map lie in the same memory as the hardware's do. */

enum { ADDRESS, RANK, TYPE, SWIZZLE, EXTENT, BOX, PACE, STRIDE };
typedef struct { int32_t bytes; uint8_t arrivals, missing, parity; } Mbarrier;
typedef struct { char *address; uint64_t stride[4]; uint32_t extent[5], box[5], pace[5], rank, type, swizzle; } Map;
typedef struct { uint32_t mbar, target; const Map *map; int32_t corner[5]; } TmaCopy;

static TmaCopy tmas[COPIES];
static int flying;

static void count_down(uint32_t address, int arrivals, int bytes) {
    Mbarrier *mbar = (Mbarrier *)shared(address, 8);
    require(mbar->missing >= arrivals && mbar->parity < 2, "an arrival that no barrier expects");
    mbar->missing -= arrivals, mbar->bytes += bytes, progress = 1;
    if (!mbar->missing && !mbar->bytes) mbar->missing = mbar->arrivals, mbar->parity ^= 1;
}

static void replace(Map *map, int field, int axis, uint64_t value) {
    uint32_t *words[] = {0, &map->rank, &map->type, &map->swizzle, map->extent, map->box, map->pace};
    if (field == ADDRESS || field == STRIDE) require(value % 16 == 0, "an unaligned map");
    if (field == ADDRESS) map->address = (char *)value;
    else if (field == STRIDE) map->stride[axis] = value;
    else words[field][axis] = value;
}

static uint32_t lines(const Map *map) {
    uint32_t count = 1;
    for (uint32_t axis = 1; axis <= map->rank; axis++) {
        require(map->box[axis] <= 256 && map->pace[axis] <= 8, "a box that is too large");
        count *= map->box[axis] / map->pace[axis];
    }
    return count;
}

static void start_tma(int rank, const uint64_t *in) {
    TmaCopy *tma = tmas + flying++;
    *tma = (TmaCopy){in[2], in[0], (Map *)in[1]};
    require(flying < COPIES && in[0] % 1024 == 0 && in[1] % 128 == 0, "an unaligned TMA copy");
    require((int)tma->map->rank == rank - 1, "a map that does not fit its copy");
    for (int axis = 0; axis < rank; axis++) tma->corner[axis] = in[3 + axis];
    for (uint32_t line = 0; line < lines(tma->map); line++) memset(shared(in[0] + 128 * line, 128), 0xFF, 128);
}

static void land(TmaCopy tma) {
    const Map *map = tma.map;
    uint32_t size = 128 / map->box[0], bytes = 128 * lines(map);
    for (uint32_t byte = 0; byte < bytes; byte += size) {
        uint32_t address = tma.target + byte, word = 0, number = byte / size;
        uint64_t inside = 1, offset = 0;
        for (uint32_t axis = 0; axis <= map->rank; axis++) {
            uint32_t count = map->box[axis] / map->pace[axis];
            uint32_t place = tma.corner[axis] + number % count * map->pace[axis];
            number /= count;
            inside &= place < map->extent[axis], offset += place * (axis ? map->stride[axis - 1] : size);
        }
        if (inside) memcpy(&word, map->address + offset, size);
        if (size == 4) word = to_tf32(word);
        memcpy(shared(address ^ (address >> 7 & 7) << 4, size), &word, size);
    }
    count_down(tma.mbar, 0, -bytes);
}

static void await(uint32_t mbar, int parity) {
    while (((Mbarrier *)shared(mbar, 8))->parity == parity) {
        int n = 0;
        while (n < flying && tmas[n].mbar != mbar) n++;
        if (n == flying) yield();
        else land(tmas[n]), tmas[n] = tmas[--flying];
    }
    progress = 1;
}

/* What LLVM calls to round to bfloat16, whose bits it takes from a float's register. */
float __truncsfbf2(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return element(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0, 0);
}

float reciprocal(float value) { return 1 / value; }

/* One instruction. Results that it updates start as its first inputs. */
void emulate(int op, int number, int inputs, int outputs, const uint64_t *in, uint64_t *out) {
    Thread *thread = threads + self;
    int together = op == SHUFFLE || op == BALLOT || op == LDMATRIX || op == MMA || (op == WGMMA && number & IN_REGISTERS);
    int kept = op == WGMMA && !(number & FRESH) ? outputs : 0;
    if (together) memcpy(thread->offered, in + kept, 8 * (inputs - kept)), meet(warps + self / 32, 32);
    if (op >= MMA && inputs >= outputs) memcpy(out, in, 8 * outputs);
    switch (op) {
    case WARP_BARRIER: meet(warps + self / 32, 32); break;
    case INIT_MBAR: *(Mbarrier *)shared(*in, 8) = (Mbarrier){0, in[1], in[1], 0}; break;
    case ARRIVE: if (!in[1]) count_down(*in, 1, 0); break;
    case EXPECT: count_down(*in, 1, in[1]); break;
    case AWAIT: await(*in, in[1]); break;
    case REPLACE: replace((Map *)shared(*in, 128), number & 7, number >> 3 & 7, inputs > 1 ? in[1] : number >> 6); break;
    case PUBLISH: memcpy((char *)*in, shared(in[1], 128), 128); break;
    case TMA: start_tma(number, in); break;
    case SM_ID: *out = 0; break;
    case CLAIM:
        if (!in[1]) thread->offered[0] = *(uint32_t *)*in, *(uint32_t *)*in = 1;
        meet(warps + self / 32, 32), *out = offered(0, 0), meet(warps + self / 32, 32);
        break;
    case FREE: *(uint32_t *)*in = 0; break;
    case THREAD: *out = self; break;
    case BLOCK: *out = block; break;
    case BARRIER: meet(&whole, count); break;
    case SHUFFLE: *out = offered(self % 32 ^ in[1], 0); break;
    case BALLOT:
        *out = 0;
        for (int lane = 0; lane < 32; lane++) *out |= (uint64_t)!!offered(lane, 0) << lane;
        break;
    case READ:
        for (int n = 0; n < outputs; n++) out[n] = ((uint32_t *)shared(*in + number, 4 * outputs))[n];
        break;
    case WRITE:
        for (int n = 1; n < inputs; n++) ((uint32_t *)shared(*in + number, 4 * (inputs - 1)))[n - 1] = in[n];
        break;
    case FETCH_ADD: *out = *(uint32_t *)shared(*in, 4), *(uint32_t *)shared(*in, 4) += in[1]; break;
    case COPY:
        require(!in[2] || in[1] % 16 == 0, "an unaligned copy");
        memset(shared(*in, 16), 0xFF, 16);
        thread->copies[thread->last++ % COPIES] = (Copy){in[0], thread->groups, in[2], (char *)in[1]};
        break;
    case COMMIT: thread->groups++; break;
    case WAIT:
        for (; thread->first < thread->last; thread->first++) {
            Copy copy = thread->copies[thread->first % COPIES];
            if ((int)copy.group >= thread->groups - number) break;
            memcpy(memset(shared(copy.target, 16), 0, 16), copy.source, copy.size);
        }
        break;
    case LDMATRIX: ldmatrix(number & ~1, number & 1, out); break;
    case ROUND: *out = to_tf32(*in); break;
    case EXP2: *out = 0, add(out, exp2f(element(*in, 0, 0)), 0); break;
    case LOG2: *out = 0, add(out, log2f(element(*in, 0, 0)), 0); break;
    case MMA: mma(number, out); break;
    case WGMMA: wgmma(number, outputs, inputs - kept, in + kept, out); break;
    }
    if (together) meet(warps + self / 32, 32);
}

static void live(void) {
    for (;;) {
        kernel(arguments);
        require(threads[self].first == threads[self].last, "a copy was never waited for");
        threads[self].finished = progress = 1;
        yield();
    }
}

static void resume(void) {
    static ucontext_t context;
    if (_setjmp(scheduler)) return;
    if (threads[self].started) _longjmp(threads[self].place, 1);
    threads[self].started = 1;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = STACK);
    makecontext(&context, live, 0);
    setcontext(&context);
}

void launch(void (*code)(const int64_t *), const int64_t *words, int blocks, int size, int bytes) {
    kernel = code, arguments = words, count = size, shared_bytes = bytes;
    for (block = blocks - 1; block >= 0; block--) {
        memset(memory, 0xFF, bytes);
        for (int n = 0; n < count; n++) threads[n].finished = threads[n].first = threads[n].last = 0;
        for (int left = count; left;) {
            left = progress = 0;
            for (self = 0; self < count; self++)
                if (!threads[self].finished) resume(), left += !threads[self].finished;
            require(progress, "some threads wait for others that never come");
        }
        require(!flying, "a TMA copy was never waited for");
    }
}
