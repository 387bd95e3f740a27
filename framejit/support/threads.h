/* What takes the place of the GIL in free-threaded CPython. With a GIL, all of it costs nothing. */
#ifndef FRAMEJIT_THREADS_H
#define FRAMEJIT_THREADS_H

#include <Python.h>

#ifdef Py_GIL_DISABLED
typedef PyMutex Mutex;
#define LOCK(mutex) PyMutex_Lock(&(mutex))
#define UNLOCK(mutex) PyMutex_Unlock(&(mutex))
#define ADD_TO(counter, amount) __atomic_add_fetch(&(counter), amount, __ATOMIC_RELAXED)
#else
typedef struct {
    char unused;
} Mutex;
#define LOCK(mutex) (void)(mutex)
#define UNLOCK(mutex) (void)(mutex)
#define ADD_TO(counter, amount) ((counter) += (amount))
#endif

#if PY_VERSION_HEX < 0x030D0000
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* Importing any other module would turn the GIL on. */
static inline PyObject *create_module(PyModuleDef *definition)
{
    PyObject *module = PyModule_Create(definition);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    return module;
}

#endif
