/* Holds Python's signal handlers back. A signal that arrives meanwhile stays pending until PyErr_CheckSignals.
 *
 * CPython runs handlers only in the thread whose id is `_PyRuntime.main_thread`, so to hold them is to store another
 * number there. Blocking signals would not do: the kernel would deliver them to a worker thread. The field is written
 * only if it holds the value expected, so a runtime that is laid out otherwise is left alone.
 *
 * Define Py_BUILD_CORE_MODULE before including Python.h.
 */
#ifndef FRAMEJIT_SIGNALS_H
#define FRAMEJIT_SIGNALS_H

#include <Python.h>
#include <internal/pycore_runtime.h>
#include <pthread.h>
#include <stdbool.h>

static inline bool swap_main_thread(unsigned long expected)
{
    if (_PyRuntime.main_thread != expected)
        return false;
    _PyRuntime.main_thread = ~expected;
    return true;
}

/* Each says whether it changed anything, which it never does outside the main thread. */
static inline bool hold_signals(void)
{
    return swap_main_thread((unsigned long)pthread_self());
}

static inline bool release_signals(void)
{
    return swap_main_thread(~(unsigned long)pthread_self());
}

/* Runs the pending handlers after a call that gave `result`. If one raises, its exception replaces the outcome. */
static inline PyObject *deliver_signals(PyObject *result)
{
    if (result) {
        if (PyErr_CheckSignals() < 0)
            Py_CLEAR(result);
        return result;
    }
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyErr_CheckSignals() == 0) {
        PyErr_Restore(type, value, traceback);
        return NULL;
    }
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return NULL;
}

#endif
