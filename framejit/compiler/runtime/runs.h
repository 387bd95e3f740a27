/* Runs consecutive kernels in one parallel region of torch's OpenMP pool. */
#ifndef FRAMEJIT_RUNS_H
#define FRAMEJIT_RUNS_H

#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "blocks.h"
#include "instructions.h"

#define PARALLEL_WORK 32768 /* eager's threshold, so that a forked child starts threads only where eager would */
#define SHARED_WORK 4096    /* enough to divide once the threads are running anyway */
#define WORK_PER_LAUNCH 64  /* what starting a kernel costs */
#define WORK_PER_STRETCH ((int64_t)1 << 23) /* of a loop, between two looks for signals: some milliseconds */
#define MOST_SPINS 256                      /* at a barrier: some microseconds */

/* All NULL if torch was built without OpenMP. */
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*thread_number)(void);
    int (*team_size)(void);
} openmp;

/* What a kernel gets; cpu/function.py is the other side. With `thread` below 0 it only fills in its needs. */
typedef struct Worker {
    int64_t thread, threads;
    char *private_scratch, *shared_scratch;
    void (*barrier)(struct Worker *);
    int64_t error;
    int64_t work, private_bytes, shared_bytes;
    const int64_t *slots;
    const int32_t *arguments;
} Worker;

typedef struct {
    int32_t function;  /* the slot with its address */
    int32_t arguments; /* where its slot numbers start in the program's list of them */
    int32_t name;      /* a constant */
    int32_t undo;      /* another launch, or -1 */
} Launch;

typedef enum { SKIPPED, ALONE, TOGETHER } Mode;

/* Consecutive launches, which share one parallel region. */
typedef struct {
    const Launch *launches;
    int count;
    int64_t *slots;
    const int32_t *arguments;
    char *modes;
    int threads;
    int64_t work, private_bytes, shared_bytes;
    char *scratch;
    int granted;          /* how many threads OpenMP gave */
    atomic_int completed; /* lowered to the position of a launch that fails */
    atomic_int failed_turn;
    /* For a loop: its code, the place of its first launch in the program, and how many trips to make at a stretch. */
    const int32_t *next, *stop, *end;
    int first;
    int64_t trips, slot_count, slot_bytes;
    char *slot_copies;
    /* The low half counts arrivals at barriers. The high half is the last barrier that was left to OpenMP. */
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t meetings;
} Run;

static inline void call_kernel(const Run *run, int position, Worker *worker)
{
    worker->arguments = run->arguments + run->launches[position].arguments;
    ((void (*)(Worker *))(intptr_t)worker->slots[run->launches[position].function])(worker);
}

static int64_t whole_lines(int64_t bytes)
{
    return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* Asks each kernel what it needs if there are this many threads. Returns the largest work of one kernel. */
static int64_t plan(Run *run, int threads)
{
    int64_t most_work = 0;
    run->threads = threads;
    run->work = run->private_bytes = run->shared_bytes = 0;
    for (int i = 0; i < run->count; i++) {
        Worker needs = {.thread = -1, .threads = threads, .slots = run->slots};
        call_kernel(run, i, &needs);
        run->modes[i] = needs.work <= 0 ? SKIPPED : threads > 1 && needs.work >= SHARED_WORK ? TOGETHER : ALONE;
        if (run->modes[i] == ALONE && threads > 1) {
            needs.threads = 1;
            call_kernel(run, i, &needs);
        }
        run->work += needs.work;
        most_work = Py_MAX(most_work, needs.work);
        run->private_bytes = Py_MAX(run->private_bytes, whole_lines(needs.private_bytes));
        run->shared_bytes = Py_MAX(run->shared_bytes, whole_lines(needs.shared_bytes));
    }
    return most_work;
}

/* One thread's way through a run. */
typedef struct {
    Worker worker;
    int thread;
    int turn; /* how many launches it has come to. All threads count alike. */
    Mode previous;
    Run *run;
    uint64_t barriers; /* how many it has come to */
} Walk;

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* OpenMP's barrier makes a system call even if no thread sleeps. So it is used only after a long wait. */
static void meet(Worker *worker)
{
    Walk *walk = (Walk *)worker;
    uint64_t number = ++walk->barriers, seen = atomic_fetch_add(&walk->run->meetings, 1) + 1;
    for (int spins = 0; seen >> 32 != number; spins++) {
        if ((uint32_t)seen >= number * walk->run->threads)
            return;
        if (spins >= MOST_SPINS)
            atomic_compare_exchange_strong(&walk->run->meetings, &seen, number << 32 | (uint32_t)seen);
        relax();
        seen = atomic_load(&walk->run->meetings);
    }
    openmp.barrier();
}

static inline void keep_in_step(Walk *walk, Mode mode)
{
    if (walk->previous != SKIPPED && (walk->previous == TOGETHER || mode == TOGETHER))
        meet(&walk->worker);
    walk->previous = mode;
}

static inline void launch(Run *run, Walk *walk, int position)
{
    Mode mode = run->modes[position];
    if (mode == SKIPPED)
        return;
    keep_in_step(walk, mode);
    int turn = walk->turn++;
    /* After a barrier all threads agree on earlier failures, so all or none enter a kernel with barriers. */
    if ((mode == ALONE && walk->thread > 0) || atomic_load_explicit(&run->failed_turn, memory_order_relaxed) < turn)
        return;
    walk->worker.threads = mode == TOGETHER ? run->threads : 1;
    call_kernel(run, position, &walk->worker);
    if (walk->worker.error) {
        atomic_store_explicit(&run->completed, position, memory_order_relaxed);
        atomic_store_explicit(&run->failed_turn, turn, memory_order_relaxed);
    }
}

/* Every thread follows the code on slots of its own, until its end or until `trips` are made. Gives where it stopped. */
static const int32_t *follow(Run *run, Walk *walk, int64_t *slots)
{
    const int32_t *next = run->next;
    for (int64_t trips = run->trips; next != run->end && trips;) {
        const int32_t operation = next[0], *x = next + 2;
        next = x + next[1];
        if (operation == ADD) {
            slots[x[0]] = arithmetic(ADD, slots[x[1]], slots[x[2]]);
        } else if (operation > ADD) {
            slots[x[0]] = arithmetic(operation, slots[x[1]], slots[x[2]]);
        } else if (operation == RUN) {
            for (int i = 0; i < x[1]; i++)
                launch(run, walk, x[0] - run->first + i);
        } else if (operation == UNLESS) {
            next += slots[x[0]] < slots[x[1]] ? 0 : x[2];
        } else if (operation == AGAIN) {
            slots[x[0]]++, trips--, next += x[1];
        } else if (operation == FLAG) {
            if (run->threads > 1)
                keep_in_step(walk, TOGETHER);
            slots[x[0]] = *(const char *)(intptr_t)slots[x[1]] != 0;
        }
    }
    return next;
}

static void work_through(Run *run, int thread)
{
    int64_t *slots = thread && run->end ? (int64_t *)(run->slot_copies + (thread - 1) * run->slot_bytes) : run->slots;
    Worker worker = {.thread = thread, .barrier = meet, .shared_scratch = run->scratch, .slots = slots};
    Walk walk = {worker, thread, .run = run};
    if (run->scratch)
        walk.worker.private_scratch = run->scratch + run->shared_bytes + thread * run->private_bytes;
    if (!run->end) {
        for (int i = 0; i < run->count; i++)
            launch(run, &walk, i);
        return;
    }
    const int32_t *stop = follow(run, &walk, slots);
    if (thread == 0)
        run->stop = stop;
}

static void team_member(void *data)
{
    Run *run = data;
    int thread = openmp.thread_number(), granted = openmp.team_size();
    if (thread == 0)
        run->granted = granted;
    if (granted == run->threads)
        work_through(run, thread);
}

/* Runs what has been planned. Returns -1 with an exception set if memory is short. */
static int execute(Run *run)
{
    for (;;) {
        Block scratch = {0};
        size_t bytes = run->shared_bytes + run->threads * run->private_bytes;
        run->slot_bytes = run->end ? whole_lines(run->slot_count * sizeof(int64_t)) : 0;
        size_t all_bytes = bytes + (run->threads - 1) * run->slot_bytes;
        if (all_bytes && take_block(&scratch, all_bytes) < 0)
            return -1;
        for (int thread = 1; run->end && thread < run->threads; thread++) {
            run->slot_copies = scratch.memory + bytes;
            memcpy(run->slot_copies + (thread - 1) * run->slot_bytes, run->slots, run->slot_count * sizeof(int64_t));
        }
        run->scratch = scratch.memory;
        run->granted = 1;
        atomic_init(&run->completed, run->count);
        atomic_init(&run->failed_turn, INT_MAX);
        atomic_init(&run->meetings, 0);
        bool is_long = run->threads > 1 || run->work >= PARALLEL_WORK || run->stop;
        PyThreadState *state = is_long ? PyEval_SaveThread() : NULL;
        if (run->threads > 1)
            openmp.parallel(team_member, run, run->threads, 0);
        else
            work_through(run, 0);
        if (state)
            PyEval_RestoreThread(state);
        give_back(scratch);
        if (run->granted == run->threads)
            return 0;
        plan(run, run->granted); /* OpenMP may grant fewer threads than were asked for; then nothing has run */
    }
}

static PyObject *deliver_signals;

/* Also those that are being held back: every write to an input that comes before a loop can be undone. */
static int look_for_signals(void)
{
    PyObject *result = PyObject_CallNoArgs(deliver_signals);
    Py_XDECREF(result);
    return result ? PyErr_CheckSignals() : -1;
}

/* Runs a planned loop in stretches, and looks for signals between them. A short loop keeps the GIL. */
static int execute_loop(Run *run)
{
    int64_t trip_work = run->work + WORK_PER_LAUNCH * (run->count + 1);
    run->trips = 1 + (run->threads > 1 ? WORK_PER_STRETCH : WORK_PER_STRETCH / 16) / trip_work;
    for (;;) {
        if (execute(run) < 0)
            return -1;
        if (run->stop == run->end || run->completed < run->count)
            return 0;
        if (look_for_signals() < 0)
            return -1;
        run->next = run->stop;
        run->trips = 1 + WORK_PER_STRETCH / trip_work;
    }
}

#endif
