/* signals.h for Python code. Each function changes the hold for one call, so no exception can leave it changed. */
#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE 1
#include "support/signals.h"
#include "support/threads.h"

static PyObject *call_first(PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "a function to call is missing");
    return PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, keywords);
}

static PyObject *held(PyObject *module, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    bool was_free = hold_signals();
    PyObject *result = call_first(arguments, count, keywords);
    return was_free && release_signals() ? deliver_signals(result) : result;
}

static PyObject *unheld(PyObject *module, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    bool was_held = release_signals();
    PyObject *result = call_first(arguments, count, keywords);
    if (was_held)
        hold_signals();
    return result;
}

static PyObject *interruptible(PyObject *module, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    if (!release_signals())
        return call_first(arguments, count, keywords);
    PyObject *result = PyErr_CheckSignals() < 0 ? NULL : deliver_signals(call_first(arguments, count, keywords));
    hold_signals();
    return result;
}

static PyObject *deliver(PyObject *module, PyObject *unused)
{
    if (!release_signals())
        Py_RETURN_NONE;
    int status = PyErr_CheckSignals();
    hold_signals();
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static int check_signals(void *unused)
{
    return PyErr_CheckSignals();
}

static PyObject *finalize(PyObject *function, PyObject *const *arguments, Py_ssize_t count)
{
    bool was_free = hold_signals();
    PyObject *result = PyObject_Vectorcall(function, arguments, count, NULL);
    if (was_free && release_signals())
        Py_AddPendingCall(check_signals, NULL); /* if the queue is full, one is in it already */
    return result;
}

/* CPython drops what is raised in `__del__` or a weak reference's callback, so handlers wait for the code after it. */
static PyObject *finalizer(PyObject *module, PyObject *function)
{
    static PyMethodDef definition = {"finalizer", (void *)finalize, METH_FASTCALL};
    PyObject *call = PyCFunction_New(&definition, function);
    PyObject *method = call ? PyInstanceMethod_New(call) : NULL;
    Py_XDECREF(call);
    return method;
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framejit.support._signals",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"held", (void *)held, METH_FASTCALL | METH_KEYWORDS},
                                 {"unheld", (void *)unheld, METH_FASTCALL | METH_KEYWORDS},
                                 {"interruptible", (void *)interruptible, METH_FASTCALL | METH_KEYWORDS},
                                 {"deliver", deliver, METH_NOARGS},
                                 {"finalizer", finalizer, METH_O},
                                 {NULL}},
};

PyMODINIT_FUNC PyInit__signals(void)
{
    return create_module(&module_definition);
}
