/* The PEP 523 frame hook, and the callable through which jitted code is entered.
 *
 * The hook is interpreter-wide and slows every Python call, so it is installed only while some thread is waiting for
 * a frame. What a thread is waiting for is its `Watch`.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif
#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

#include "frames/pacing.h"
#include "support/signals.h"
#include "support/threads.h"

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#define FRAME_FUNCTION(frame) PyStackRef_AsPyObjectBorrow((frame)->f_funcobj)
#define FRAME_CODE(frame) ((PyCodeObject *)PyStackRef_AsPyObjectBorrow((frame)->f_executable))
#define FRAME_LOCAL(frame, i) PyStackRef_AsPyObjectBorrow((frame)->localsplus[i])
#else
#include <internal/pycore_frame.h>
#define FRAME_LOCAL(frame, i) ((frame)->localsplus[i])
#if PY_VERSION_HEX >= 0x030D0000
#define FRAME_CODE(frame) ((PyCodeObject *)(frame)->f_executable)
#else
#define FRAME_CODE(frame) ((frame)->f_code)
#endif
#if PY_VERSION_HEX >= 0x030C0000
#define FRAME_FUNCTION(frame) ((frame)->f_funcobj)
#else
#define FRAME_FUNCTION(frame) ((PyObject *)(frame)->f_func)
#endif
#endif

/* Under the hook every Python call nests in C, where 3.12 allows few levels. Deeper callees are left alone. */
#define MAX_WATCHED_DEPTH 64
#define INLINE_SLOTS 16

/* The runner gets levels of recursion beyond the user's limit, and those that it takes do not count against that. */
#define SPARE_LEVELS 100
#if PY_VERSION_HEX >= 0x030C0000
#define LEVELS_LEFT(thread) ((thread)->py_recursion_remaining)
#define RUNNER_LEVELS 3
#else
#define LEVELS_LEFT(thread) ((thread)->recursion_remaining)
#define RUNNER_LEVELS 4 /* a built-in function takes one too */
#endif

/* Given by hook.py. */
static PyObject *run_original, *opaque_files, *dynamo_callback, *module_entries[2];
static PyTypeObject *suspension_type, *failure_type, *tensor_type;

static PyObject *name_entry, *name_finish, *name_after_first_call, *name_at;

/* ---- The C stack */

static _Thread_local uintptr_t stack_limit, stack_size;

static void find_stack(void)
{
    size_t size = 0;
    void *limit = NULL;
#ifdef __APPLE__
    size = pthread_get_stacksize_np(pthread_self());
    limit = (char *)pthread_get_stackaddr_np(pthread_self()) - size;
#else
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &limit, &size);
        pthread_attr_destroy(&attributes);
    }
#endif
    stack_limit = (uintptr_t)limit;
    stack_size = size ? size : 1;
}

/* Whether less than one part in `parts` of this thread's stack is left. */
static inline bool stack_is_below(int parts)
{
    if (!stack_size)
        find_stack();
    return (uintptr_t)__builtin_frame_address(0) - stack_limit < stack_size / parts;
}

static inline bool stack_is_exhausted(void)
{
    if (!stack_is_below(16))
        return false;
    PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is nearly full");
    return true;
}

/* ---- Installing the hook */

/* Off if `runner` is NULL. All references are owned. */
typedef struct {
    PyObject *runner;
    PyObject *cache;    /* if set, the next frame of `function` goes to it, and no other frame is wanted */
    PyObject *function; /* without a cache, its next frame is the only one that is not wanted */
    int depth;
    const void *greenlet; /* whose frames are wanted, if there is no cache */
    bool wants_modules;   /* and of other frames, only those that take a tensor */
} Watch;

static _Thread_local Watch watch;
static Mutex hook_lock; /* for the next two, and for installing */
static Py_ssize_t watching_threads;
static _PyFrameEvalFunction previous_hook = _PyEval_EvalFrameDefault;

static PyObject *hook(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing);

/* Greenlets share a thread and its state, but each has a stack of frames of its own, whose first chunk stays put. */
static const void *current_greenlet(void)
{
    _PyStackChunk *chunk = PyThreadState_Get()->datastack_chunk;
    while (chunk && chunk->previous)
        chunk = chunk->previous;
    return chunk;
}

/* Whether another greenlet has left its watch on, by waiting inside a generator or a function written in C. */
static inline bool is_foreign(const Watch *candidate)
{
    return candidate->runner && !candidate->cache && candidate->greenlet != current_greenlet();
}

/* The hook that was there before may be gone by the time that someone who has kept ours puts it back. */
static void uninstall(PyInterpreterState *interpreter)
{
    _PyInterpreterState_SetEvalFrameFunc(interpreter, previous_hook);
    previous_hook = _PyEval_EvalFrameDefault;
}

static void end_watch(Watch ended)
{
    Py_XDECREF(ended.runner);
    Py_XDECREF(ended.cache);
    Py_XDECREF(ended.function);
}

static Watch exchange_watch(Watch next)
{
    Watch earlier = watch;
    watch = next;
    if (!earlier.runner == !next.runner)
        return earlier;
    LOCK(hook_lock);
    watching_threads += next.runner ? 1 : -1;
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction installed = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    if (next.runner && installed != hook) {
        previous_hook = installed;
        _PyInterpreterState_SetEvalFrameFunc(interpreter, hook);
    } else if (!watching_threads && installed == hook) {
        uninstall(interpreter);
    }
    UNLOCK(hook_lock);
    return earlier;
}

static void restore_watch(Watch earlier)
{
    end_watch(exchange_watch(earlier));
}

/* Returns the watch to restore later. Another greenlet's is ended: restored after its owner's end, it would last. */
static Watch swap_watch(Watch next)
{
    if (is_foreign(&watch))
        restore_watch((Watch){0});
    return exchange_watch(next);
}

static void forget_other_threads(void)
{
    hook_lock = (Mutex){0};
    watching_threads = watch.runner != NULL;
    running_calls = hurrying_threads = 0;
}

/* Whether torch.compile is waiting for this thread's frames; it would take framejit's own for the user's. */
static bool dynamo_is_watching(void)
{
    _PyFrameEvalFunction installed = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
    if (installed == _PyEval_EvalFrameDefault || installed == hook)
        return false;
    PyObject *callback = PyObject_CallNoArgs(dynamo_callback);
    if (!callback)
        PyErr_Clear();
    Py_XDECREF(callback);
    return callback && callback != Py_None && callback != Py_False;
}

/* ---- Running a frame's replacement */

static inline bool is_plain_function_code(PyCodeObject *code)
{
    return (code->co_flags & (CO_OPTIMIZED | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) == CO_OPTIMIZED;
}

static inline Py_ssize_t parameter_count(PyCodeObject *code)
{
    return code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
           !!(code->co_flags & CO_VARKEYWORDS);
}

/* The frame's result, or RUN_ORIGINAL. `slots` are the function and its parameters. */
static PyObject *run_segments(PyObject *runner, PyObject *cache, PyObject *const *slots, Py_ssize_t count)
{
    PyThreadState *thread = PyThreadState_Get();
    LEVELS_LEFT(thread) += SPARE_LEVELS;
    hold_signals();
    PyObject *result = PyObject_Vectorcall(cache, slots, count, NULL);
    if (result && Py_IS_TYPE(result, failure_type)) {
        Py_SETREF(result, PyObject_GetAttr(result, name_at));
        if (result)
            Py_SETREF(result, PyObject_Vectorcall(result, slots, count, NULL));
    }
    while (result && PyObject_TypeCheck(result, suspension_type))
        Py_SETREF(result, PyObject_CallMethodOneArg(runner, name_finish, result));
    LEVELS_LEFT(thread) -= SPARE_LEVELS;
    /* Also if they were held before: that may have been by another greenlet, which has ended since. */
    return release_signals() ? deliver_signals(result) : result;
}

static PyObject *run_segments_of_frame(PyObject *runner, PyObject *cache, _PyInterpreterFrame *frame)
{
    Py_ssize_t count = 1 + parameter_count(FRAME_CODE(frame));
    PyObject *inline_slots[INLINE_SLOTS];
    PyObject **slots = count <= INLINE_SLOTS ? inline_slots : PyMem_New(PyObject *, count);
    if (!slots)
        return PyErr_NoMemory();
    slots[0] = FRAME_FUNCTION(frame);
    for (Py_ssize_t i = 1; i < count; i++)
        slots[i] = FRAME_LOCAL(frame, i - 1);
    PyObject *result = run_segments(runner, cache, slots, count);
    if (slots != inline_slots)
        PyMem_Free(slots);
    return result;
}

/* Gives `result` in place of a frame that has not started. */
static PyObject *replace_frame(PyThreadState *thread, _PyInterpreterFrame *frame, PyObject *result)
{
#if PY_VERSION_HEX >= 0x030C0000
    /* Popping the frame is now the hook's job, and throwing into it is the only exported way. */
    PyObject *error = PyErr_GetRaisedException();
    PyThreadState_EnterTracing(thread);
    PyErr_SetNone(PyExc_GeneratorExit);
    _PyEval_EvalFrameDefault(thread, frame, 1);
    PyThreadState_LeaveTracing(thread);
    PyErr_SetRaisedException(error);
#endif
    return result;
}

static PyObject *evaluate_entered_frame(PyThreadState *thread, _PyInterpreterFrame *frame)
{
    Watch entered = swap_watch((Watch){0});
    PyObject *result = run_segments_of_frame(entered.runner, entered.cache, frame);
    Py_DECREF(entered.runner);
    Py_DECREF(entered.cache);
    Py_DECREF(entered.function);
    if (result != run_original)
        return replace_frame(thread, frame, result);
    Py_DECREF(result);
    return _PyEval_EvalFrameDefault(thread, frame, 0);
}

static PyObject *offer_frame(_PyInterpreterFrame *frame)
{
    Watch paused = swap_watch((Watch){0});
    PyObject *cache = PyObject_CallMethodOneArg(paused.runner, name_entry, (PyObject *)FRAME_CODE(frame));
    PyObject *result = NULL;
    if (cache)
        result = cache == Py_None ? Py_NewRef(run_original) : run_segments_of_frame(paused.runner, cache, frame);
    Py_XDECREF(cache);
    restore_watch(paused);
    return result;
}

static bool is_opaque(PyCodeObject *code)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(opaque_files); i++)
        if (PyUnicode_Tailmatch(code->co_filename, PyTuple_GET_ITEM(opaque_files, i), 0, PY_SSIZE_T_MAX, -1) == 1)
            return true;
    return false;
}

static bool takes_tensor(_PyInterpreterFrame *frame)
{
    PyCodeObject *code = FRAME_CODE(frame);
    for (int i = 0; i < code->co_argcount + code->co_kwonlyargcount; i++)
        if (Py_IS_TYPE(FRAME_LOCAL(frame, i), tensor_type))
            return true;
    return false;
}

static PyObject *evaluate_unwatched(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing)
{
    Watch paused = swap_watch((Watch){0});
    PyObject *result = _PyEval_EvalFrameDefault(thread, frame, throwing);
    restore_watch(paused);
    return result;
}

static PyObject *evaluate_watched_frame(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing)
{
    PyCodeObject *code = FRAME_CODE(frame);
    /* A module's body is an import: it runs once, and so does what it calls. */
    bool is_body = !(code->co_flags & CO_OPTIMIZED);
    if (is_body || watch.depth >= MAX_WATCHED_DEPTH || stack_is_below(2) || is_opaque(code))
        return evaluate_unwatched(thread, frame, throwing);
    bool is_module = code->co_name == module_entries[0] || code->co_name == module_entries[1];
    if (FRAME_FUNCTION(frame) == watch.function) {
        Py_CLEAR(watch.function);
    } else if (!throwing && is_plain_function_code(code) && (!watch.wants_modules || is_module || takes_tensor(frame))) {
        PyObject *result = offer_frame(frame);
        if (result != run_original)
            return replace_frame(thread, frame, result);
        Py_DECREF(result);
        if (watch.wants_modules && is_module) /* its submodules are no calls of their own */
            return evaluate_unwatched(thread, frame, throwing);
    }
    watch.depth++;
    PyObject *result = _PyEval_EvalFrameDefault(thread, frame, throwing);
    watch.depth--;
    return result;
}

static PyObject *hook(PyThreadState *thread, _PyInterpreterFrame *frame, int throwing)
{
    /* Another hook may have been installed over this one, and have passed the frame on. */
    bool is_installed = _PyInterpreterState_GetEvalFrameFunc(thread->interp) == hook;
    if (is_installed && !watching_threads) {
        LOCK(hook_lock);
        if (!watching_threads && _PyInterpreterState_GetEvalFrameFunc(thread->interp) == hook)
            uninstall(thread->interp);
        UNLOCK(hook_lock);
    }
    if (is_foreign(&watch))
        restore_watch((Watch){0});
    if (!throwing && stack_is_exhausted())
        return _PyEval_EvalFrameDefault(thread, frame, 1);
    if (is_installed && watch.cache && FRAME_FUNCTION(frame) == watch.function && !throwing)
        return evaluate_entered_frame(thread, frame);
    /* `tracing` is set while a debugger's or profiler's own code runs. */
    if (is_installed && watch.runner && !watch.cache && !thread->tracing)
        return evaluate_watched_frame(thread, frame, throwing);
    return _PyEval_EvalFrameDefault(thread, frame, throwing);
}

/* ---- The jitted entry */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function;
    PyObject *first; /* an argument to put before the caller's, or NULL */
    PyObject *runner;
    PyObject *code, *cache; /* what `runner.entry` last answered, valid while `generation` is current */
    PyObject *rest;         /* `runner.rest` or NULL: a bytearray whose byte says how many calls to leave to CPython */
    size_t generation;
    bool has_been_called;
} Entry;

static size_t generation;

/* A new reference to the cache, or to None. */
static PyObject *entry_find_cache(Entry *self)
{
    PyObject *code = PyFunction_GET_CODE(self->function), *known;
    size_t asked_in = generation;
    Py_BEGIN_CRITICAL_SECTION(self);
    known = code == self->code && self->generation == asked_in ? Py_NewRef(self->cache) : NULL;
    Py_END_CRITICAL_SECTION();
    if (known)
        return known;
    Py_INCREF(code);
    PyObject *cache = is_plain_function_code((PyCodeObject *)code)
                          ? PyObject_CallMethodOneArg(self->runner, name_entry, code)
                          : Py_NewRef(Py_None);
    if (cache) {
        Py_BEGIN_CRITICAL_SECTION(self);
        PyObject *stale_cache = self->cache, *stale_code = self->code;
        self->cache = Py_NewRef(cache);
        self->code = Py_NewRef(code);
        self->generation = asked_in;
        Py_XDECREF(stale_cache);
        Py_XDECREF(stale_code);
        Py_END_CRITICAL_SECTION();
    }
    Py_DECREF(code);
    return cache;
}

static inline bool binds_by_position(PyCodeObject *code, Py_ssize_t count)
{
    return !code->co_kwonlyargcount && code->co_argcount + 3 <= INLINE_SLOTS &&
           (count == code->co_argcount || (count > code->co_argcount && (code->co_flags & CO_VARARGS)));
}

/* What the hook would do, for a call that needs no frame to bind its arguments. */
static PyObject *entry_run_by_position(Entry *self, PyObject *cache, PyObject *const *arguments, Py_ssize_t count)
{
    PyCodeObject *code = (PyCodeObject *)PyFunction_GET_CODE(self->function);
    int named = code->co_argcount, flags = code->co_flags;
    PyObject *slots[INLINE_SLOTS], **next = slots, *rest = NULL, *keywords = NULL, *result = NULL;
    *next++ = self->function;
    for (int i = 0; i < named; i++)
        *next++ = arguments[i];
    if (flags & CO_VARARGS) {
        if (!(*next++ = rest = PyTuple_New(count - named)))
            return NULL;
        for (Py_ssize_t i = named; i < count; i++)
            PyTuple_SET_ITEM(rest, i - named, Py_NewRef(arguments[i]));
    }
    if (!(flags & CO_VARKEYWORDS) || (*next++ = keywords = PyDict_New()))
        result = run_segments(self->runner, cache, slots, next - slots);
    Py_XDECREF(rest);
    Py_XDECREF(keywords);
    return result;
}

static inline bool entry_rests(Entry *self)
{
    volatile unsigned char *calls = self->rest ? (unsigned char *)PyByteArray_AS_STRING(self->rest) : NULL;
    unsigned char left = calls ? *calls : 0; /* threads may lose a count, which does no harm */
    if (left)
        *calls = left - 1;
    return left;
}

static PyObject *entry_run(Entry *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    /* The last half of the stack is kept for plain calls, which need far less of it than compiling does. */
    if (entry_rests(self) || stack_is_below(2) || dynamo_is_watching())
        return stack_is_exhausted() ? NULL : PyObject_Vectorcall(self->function, arguments, count, keywords);
    PyObject *cache = entry_find_cache(self), *result;
    if (!cache)
        return NULL;
    if (cache == Py_None) {
        result = Py_NewRef(run_original);
    } else if (!keywords && binds_by_position((PyCodeObject *)PyFunction_GET_CODE(self->function), count)) {
        result = entry_run_by_position(self, cache, arguments, count);
    } else {
        Watch earlier = swap_watch((Watch){Py_NewRef(self->runner), Py_NewRef(cache), Py_NewRef(self->function)});
        result = PyObject_Vectorcall(self->function, arguments, count, keywords);
        restore_watch(earlier);
    }
    Py_DECREF(cache);
    if (result == run_original)
        Py_SETREF(result, PyObject_Vectorcall(self->function, arguments, count, keywords));
    return result;
}

static PyObject *entry_run_with_first(Entry *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    Py_ssize_t total = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    PyObject *inline_all[INLINE_SLOTS];
    PyObject **all = total < INLINE_SLOTS ? inline_all : PyMem_New(PyObject *, total + 1);
    if (!all)
        return PyErr_NoMemory();
    all[0] = self->first;
    for (Py_ssize_t i = 0; i < total; i++)
        all[i + 1] = arguments[i];
    PyObject *result = entry_run(self, all, count + 1, keywords);
    if (all != inline_all)
        PyMem_Free(all);
    return result;
}

static PyObject *entry_call(PyObject *object, PyObject *const *arguments, size_t flagged_count, PyObject *keywords)
{
    Entry *self = (Entry *)object;
    bool is_first_call = !self->has_been_called, is_watched = watching_threads && watch.runner;
    self->has_been_called = true;
    ADD_TO(running_calls, 1);
    ADD_TO(started_calls, 1);
    Watch paused = is_watched ? swap_watch((Watch){0}) : (Watch){0};
    PyObject *result = (self->first ? entry_run_with_first : entry_run)(self, arguments,
                                                                       PyVectorcall_NARGS(flagged_count), keywords);
    if (is_first_call && result && self->code) {
        PyObject *none = PyObject_CallMethodNoArgs(self->runner, name_after_first_call);
        if (!none)
            Py_CLEAR(result);
        Py_XDECREF(none);
    }
    ADD_TO(running_calls, -1);
    if (is_watched)
        restore_watch(paused);
    return result;
}

static PyObject *entry_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    PyObject *runner, *function, *first = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!|O", &runner, &PyFunction_Type, &function, &first))
        return NULL;
    Entry *self = (Entry *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    /* Subclasses inherit this flag only from 3.12. */
    if (type->tp_call == PyVectorcall_Call)
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    self->vectorcall = entry_call;
    self->runner = Py_NewRef(runner);
    self->function = Py_NewRef(function);
    self->first = Py_XNewRef(first);
    if (PyObject_HasAttrString(runner, "rest") && !(self->rest = PyObject_GetAttrString(runner, "rest")))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int entry_traverse(Entry *self, visitproc visit, void *arg)
{
    Py_VISIT(self->function);
    Py_VISIT(self->first);
    Py_VISIT(self->runner);
    Py_VISIT(self->cache);
    return 0;
}

static void entry_dealloc(Entry *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->function);
    Py_XDECREF(self->first);
    Py_XDECREF(self->rest);
    Py_DECREF(self->runner);
    Py_XDECREF(self->code);
    Py_XDECREF(self->cache);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *entry_get_runner(Entry *self, void *unused)
{
    return Py_NewRef(self->runner);
}

static PyTypeObject entry_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framejit.frames._hook.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = entry_new,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Entry, vectorcall),
    .tp_getset = (PyGetSetDef[]){{"_framejit_runner", (getter)entry_get_runner}, {NULL}},
};

/* ---- The module */

static PyObject *call_intercepting(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "call_intercepting takes a runner and a function");
    Watch wanted = {Py_NewRef(arguments[0]), NULL, Py_NewRef(arguments[1]), .greenlet = current_greenlet()};
    Watch earlier = swap_watch(wanted);
    PyObject *result = PyObject_Vectorcall(arguments[1], arguments + 2, count - 2, NULL);
    restore_watch(earlier);
    return result;
}

static PyObject *call_reaching_modules(PyObject *module, PyObject *const *arguments, Py_ssize_t count, PyObject *names)
{
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "call_reaching_modules takes a runner and a function");
    /* These frames are wanted already inside a call that breaks the graph, or inside another method of the module. */
    bool is_watched = watch.runner && !is_foreign(&watch);
    int is_covered = is_watched && watch.wants_modules ? PyObject_RichCompareBool(watch.runner, arguments[0], Py_EQ)
                                                       : is_watched;
    if (is_covered < 0)
        return NULL;
    if (is_covered || stack_is_below(2) || dynamo_is_watching())
        return PyObject_Vectorcall(arguments[1], arguments + 2, count - 2, names);
    Watch earlier = swap_watch((Watch){Py_NewRef(arguments[0]), .greenlet = current_greenlet(), .wants_modules = true});
    ADD_TO(running_calls, 1);
    PyObject *result = PyObject_Vectorcall(arguments[1], arguments + 2, count - 2, names);
    ADD_TO(running_calls, -1);
    restore_watch(earlier);
    return result;
}

static PyObject *call_users(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "call_users takes a function");
    PyThreadState *thread = PyThreadState_Get();
    LEVELS_LEFT(thread) -= SPARE_LEVELS - RUNNER_LEVELS;
    bool was_held = release_signals();
    PyObject *result = PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, NULL);
    if (was_held)
        hold_signals();
    LEVELS_LEFT(thread) += SPARE_LEVELS - RUNNER_LEVELS;
    return result;
}

static PyObject *forget_caches(PyObject *module, PyObject *unused)
{
    ADD_TO(generation, 1);
    Py_RETURN_NONE;
}

static PyObject *is_installed(PyObject *module, PyObject *unused)
{
    return PyBool_FromLong(_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == hook);
}

static PyObject *configure(PyObject *module, PyObject *arguments)
{
    if (!PyArg_ParseTuple(arguments, "OO!O!O!O(UU)O!", &run_original, &PyType_Type, &suspension_type, &PyType_Type,
                          &failure_type, &PyTuple_Type, &opaque_files, &dynamo_callback, module_entries,
                          module_entries + 1, &PyType_Type, &tensor_type))
        return NULL;
    Py_INCREF(arguments); /* kept for good */
    Py_RETURN_NONE;
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framejit.frames._hook",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"call_intercepting", (void *)call_intercepting, METH_FASTCALL},
                                 {"call_users", (void *)call_users, METH_FASTCALL},
                                 {"call_reaching_modules", (void *)call_reaching_modules,
                                  METH_FASTCALL | METH_KEYWORDS},
                                 {"give_way", give_way, METH_O},
                                 {"hurrying", hurrying, METH_O},
                                 {"forget_caches", forget_caches, METH_NOARGS},
                                 {"is_installed", is_installed, METH_NOARGS},
                                 {"configure", configure, METH_VARARGS},
                                 {NULL}},
};

PyMODINIT_FUNC PyInit__hook(void)
{
    if (!(name_entry = PyUnicode_InternFromString("entry")) || !(name_finish = PyUnicode_InternFromString("finish")) ||
        !(name_after_first_call = PyUnicode_InternFromString("after_first_call")) ||
        !(name_at = PyUnicode_InternFromString("at")))
        return NULL;
    pthread_atfork(NULL, NULL, forget_other_threads);
    PyObject *module = create_module(&module_definition);
    if (module && PyModule_AddType(module, &entry_type) < 0)
        Py_CLEAR(module);
    return module;
}
