/* Makes the thread that compiles in the background give way to calls. Part of _hook.c.
 *
 * Left alone, that thread would keep the GIL for the whole switch interval each time that an operator of a request
 * lets go of it. A profile function makes it stop often, and rest while any jitted call is running.
 */
#include <time.h>

#include "support/threads.h"

#define SLICE_NANOSECONDS 400000
#define REST_PER_WORK 6
#define NAP_NANOSECONDS 10000000
#define PEEK(counter) __atomic_load_n(&(counter), __ATOMIC_RELAXED) /* without the GIL */

static Py_ssize_t running_calls, hurrying_threads;
static size_t started_calls;

/* Shape inference runs ATen's kernels, which give the thread an OpenMP pool. While there are more such threads than
 * cores, GNU OpenMP stops spinning in all pools, and small operators take twice as long. May be NULL. */
static int (*end_thread_pool)(int kind);
#define SOFT_PAUSE 1

static int64_t nanoseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Sleeps for as long as calls keep coming, up to `owed`. The shortest rest lets in a thread on its way to a call. */
static void rest(int64_t owed)
{
    static _Thread_local size_t calls_seen;
    do {
        size_t started = PEEK(started_calls);
        bool is_busy = !PEEK(hurrying_threads) && (PEEK(running_calls) > 0 || started != calls_seen);
        struct timespec nap = {0, is_busy ? Py_MIN(owed, NAP_NANOSECONDS) : 1};
        calls_seen = started;
        nanosleep(&nap, NULL);
        owed = is_busy ? owed - nap.tv_nsec : 0;
    } while (owed > 0);
}

/* What counts is the thread's own time, so it also rests for LLVM's, which takes a core but not the GIL. */
static int pace(PyObject *unused, PyFrameObject *frame, int event, PyObject *argument)
{
    static _Thread_local int64_t resumed_at, worked_before;
    if (nanoseconds(CLOCK_MONOTONIC) - resumed_at < SLICE_NANOSECONDS)
        return 0;
    Py_BEGIN_ALLOW_THREADS
    if (end_thread_pool)
        end_thread_pool(SOFT_PAUSE);
    rest((nanoseconds(CLOCK_THREAD_CPUTIME_ID) - worked_before) * REST_PER_WORK);
    Py_END_ALLOW_THREADS
    resumed_at = nanoseconds(CLOCK_MONOTONIC);
    worked_before = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    return 0;
}

static PyObject *give_way(PyObject *module, PyObject *address)
{
    if (!(end_thread_pool = PyLong_AsVoidPtr(address)) && PyErr_Occurred())
        return NULL;
    PyEval_SetProfile(pace, NULL);
    Py_RETURN_NONE;
}

static PyObject *hurrying(PyObject *module, PyObject *function)
{
    ADD_TO(hurrying_threads, 1);
    PyObject *result = PyObject_CallNoArgs(function);
    ADD_TO(hurrying_threads, -1);
    return result;
}
