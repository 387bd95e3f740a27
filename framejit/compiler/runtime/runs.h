/* Runs consecutive kernels in one parallel region of torch's OpenMP pool. */
#ifndef FRAMEJIT_RUNS_H
#define FRAMEJIT_RUNS_H

#include <Python.h>
#include <stdatomic.h>

#include "blocks.h"

#define PARALLEL_WORK 32768 /* eager's threshold, so that a forked child starts threads only where eager would */
#define SHARED_WORK 4096    /* enough to divide once the threads are running anyway */

/* All NULL if torch was built without OpenMP. */
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*thread_number)(void);
    int (*team_size)(void);
} openmp;

/* What a kernel gets; cpu/function.py is the other side. With `thread` below 0 it only fills in its needs. */
typedef struct {
    int64_t thread, threads;
    char *private_scratch, *shared_scratch;
    void (*barrier)(void);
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
    const int64_t *slots;
    const int32_t *arguments;
    char *modes;
    int threads;
    int64_t work, private_bytes, shared_bytes;
    char *scratch;
    int granted;          /* how many threads OpenMP gave */
    atomic_int completed; /* lowered to the position of a launch that fails */
} Run;

static inline void call_kernel(const Run *run, int position, Worker *worker)
{
    worker->slots = run->slots;
    worker->arguments = run->arguments + run->launches[position].arguments;
    ((void (*)(Worker *))(intptr_t)run->slots[run->launches[position].function])(worker);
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
        Worker needs = {.thread = -1, .threads = threads};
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

static void work_through(Run *run, int thread)
{
    Worker worker = {.barrier = openmp.barrier, .shared_scratch = run->scratch};
    if (run->scratch)
        worker.private_scratch = run->scratch + run->shared_bytes + thread * run->private_bytes;
    Mode previous = SKIPPED;
    for (int i = 0; i < run->count; i++) {
        Mode mode = run->modes[i];
        if (mode == SKIPPED)
            continue;
        if (previous != SKIPPED && (previous == TOGETHER || mode == TOGETHER))
            openmp.barrier();
        previous = mode;
        /* After a barrier all threads agree on earlier failures, so all or none enter a kernel with barriers. */
        if ((mode == ALONE && thread > 0) || atomic_load_explicit(&run->completed, memory_order_relaxed) < i)
            continue;
        worker.thread = thread;
        worker.threads = mode == TOGETHER ? run->threads : 1;
        call_kernel(run, i, &worker);
        if (worker.error)
            atomic_store_explicit(&run->completed, i, memory_order_relaxed);
    }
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
        if (bytes && take_block(&scratch, bytes) < 0)
            return -1;
        run->scratch = scratch.memory;
        run->granted = 1;
        atomic_init(&run->completed, run->count);
        PyThreadState *state = run->threads > 1 || run->work >= PARALLEL_WORK ? PyEval_SaveThread() : NULL;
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

#endif
