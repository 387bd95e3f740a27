/* Makes the thread that compiles in the background give way to calls. Part of _hook.c.
 *
 * Left alone, that thread would keep the GIL for the whole switch interval each time that an operator of a request
 * lets go of it. A profile function makes it stop often, and rest while any jitted call is running.
 */
#include <time.h>

#include "support/threads.h"

#define SLICE_NANOSECONDS 400000
#define REST_PER_WORK 6
#define LONGEST_REST_NANOSECONDS 100000000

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

static int pace(PyObject *unused, PyFrameObject *frame, int event, PyObject *argument)
{
    static _Thread_local int64_t resumed_at, worked_before;
    static _Thread_local size_t calls_seen;
    if (event != PyTrace_CALL || nanoseconds(CLOCK_MONOTONIC) - resumed_at < SLICE_NANOSECONDS)
        return 0;
    bool is_busy = !hurrying_threads && (running_calls > 0 || started_calls != calls_seen);
    int64_t worked = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - worked_before;
    /* The shortest rest lets in a thread that is on its way to a call. */
    struct timespec rest = {0, is_busy ? Py_MIN(worked * REST_PER_WORK, LONGEST_REST_NANOSECONDS) : 1};
    calls_seen = started_calls;
    Py_BEGIN_ALLOW_THREADS
    if (end_thread_pool)
        end_thread_pool(SOFT_PAUSE);
    nanosleep(&rest, NULL);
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
