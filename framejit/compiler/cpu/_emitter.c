/* Turns several LLVM modules into object code at once. llvmlite's own call holds a lock for the whole process.
 *
 * The threads are unknown to Python, so neither gevent nor a tracer sees them, and they end with the call.
 */
#define PY_SSIZE_T_CLEAN
#include "support/threads.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#define MOST_THREADS 8
#define STACK_BYTES ((size_t)8 << 20) /* LLVM recurses, and expects a main thread's */

typedef struct {
    void *(*emit)(void *machine, void *module, int as_object, const char **error);
    void **items; /* modules, each replaced by its buffer or by NULL */
    Py_ssize_t count;
    _Atomic Py_ssize_t next;
} Batch;

typedef struct {
    Batch *batch;
    void *machine;
    pthread_t thread;
} Emitter;

static void *work(void *data)
{
    Emitter *emitter = data;
    Batch *batch = emitter->batch;
    const char *error;
    for (Py_ssize_t at; (at = batch->next++) < batch->count;)
        batch->items[at] = batch->emit(emitter->machine, batch->items[at], 1, &error);
    return NULL;
}

/* This thread works too, so the batch gets done even if no other can be started. */
static void share(Batch *batch, void *const *machines, Py_ssize_t threads)
{
    Emitter others[MOST_THREADS];
    pthread_attr_t attributes;
    sigset_t all, usual;
    int started = 0;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    for (; started + 1 < threads; started++) {
        others[started] = (Emitter){batch, machines[started + 1]};
        if (pthread_create(&others[started].thread, &attributes, work, others + started))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    pthread_attr_destroy(&attributes);
    work(&(Emitter){batch, machines[0]});
    while (started)
        pthread_join(others[--started].thread, NULL);
}

static PyObject *emit_all(PyObject *module, PyObject *arguments)
{
    unsigned long long function;
    Py_buffer machines, items;
    if (!PyArg_ParseTuple(arguments, "Ky*w*", &function, &machines, &items))
        return NULL;
    Batch batch = {(void *)(uintptr_t)function, items.buf, items.len / sizeof(void *)};
    Py_BEGIN_ALLOW_THREADS
    share(&batch, machines.buf, Py_MIN(machines.len / sizeof(void *), MOST_THREADS));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&machines);
    PyBuffer_Release(&items);
    Py_RETURN_NONE;
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framejit.compiler.cpu._emitter",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"emit_all", emit_all, METH_VARARGS}, {NULL}},
};

PyMODINIT_FUNC PyInit__emitter(void)
{
    return create_module(&module_definition);
}
