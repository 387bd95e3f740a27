/* Runs a compiled graph: a flat program that allocates tensors, launches runs of kernels and calls torch's bindings.
 *
 * program.py writes the programs, and nothing here checks them. A call has two register files: `objects`, which starts
 * with the inputs, and `slots`, which holds the addresses, sizes and scalars that kernels read.
 */
#include <Python.h>
#include <stddef.h>

#include "runs.h"
#include "torch_internals/tensor_view.h"

/* A direct route to torch's allocator, unused if torch lacks it. */
static struct {
    int32_t (*empty_strided)(int64_t ndim, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                             int32_t device_type, int32_t device_index, void **tensor);
    PyObject *(*wrap)(void *tensor);
    int32_t (*delete_tensor)(void *tensor);
} torch;
/* The constructor and the destructor of c10's ExcludeDispatchKeyGuard, which holds two words. */
static struct {
    void (*enter)(void *guard, uint64_t keys);
    void (*leave)(void *guard);
} key_guard;
static PyObject *get_thread_count, *profiler_globals, *profiler_flag, *profiler_range;

#define TRIPS_PER_TURN 4096 /* of a loop that holds the GIL, before other threads get it */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *parts; /* the constructor's arguments, which own all that the fields below point to */
    PyObject *constants;
    const int32_t *code, *arguments;
    const Launch *launches;
    const int64_t *initial_slots;
    Py_ssize_t input_count, object_count, slot_count, launch_count;
    unsigned long long skipped_keys; /* of torch's dispatcher, during a call */
    PyObject *weak_references;
} Program;

typedef struct {
    Program *program;
    int64_t *slots;
    PyObject **objects;
    char *modes;
    Block arena;
    int completed; /* how many launches have run */
} Frame;

/* A range of its own for each kernel, with the same threads as without the profiler. */
static int execute_profiled(Frame *frame, Run *run)
{
    atomic_init(&run->completed, 0);
    for (int i = 0; i < run->count; i++) {
        Run single = {run->launches + i, 1, run->slots, run->arguments, run->modes + i};
        plan(&single, run->modes[i] == TOGETHER ? run->threads : 1);
        PyObject *name = PyTuple_GET_ITEM(frame->program->constants, run->launches[i].name);
        PyObject *range = PyObject_CallOneArg(profiler_range, name);
        PyObject *entered = range ? PyObject_CallMethod(range, "__enter__", NULL) : NULL;
        bool ran = entered && execute(&single) == 0;
        if (ran)
            run->completed += single.completed;
        PyObject *left = ran ? PyObject_CallMethod(range, "__exit__", "OOO", Py_None, Py_None, Py_None) : NULL;
        Py_XDECREF(range);
        Py_XDECREF(entered);
        if (!left)
            return -1;
        Py_DECREF(left);
        if (!single.completed)
            break;
    }
    return 0;
}

static int thread_count(void)
{
    if (!openmp.parallel)
        return 1;
    PyObject *count = PyObject_CallNoArgs(get_thread_count);
    int threads = count ? (int)PyLong_AsLong(count) : -1;
    Py_XDECREF(count);
    return threads;
}

static bool is_profiling(void)
{
    return PyDict_GetItem(profiler_globals, profiler_flag) == Py_True;
}

/* Runs launches once each, or as the code of a loop says. */
static int run_launches(Frame *frame, int first, int count, const int32_t *code, int length)
{
    Program *program = frame->program;
    Run run = {program->launches + first, count, frame->slots, program->arguments, frame->modes};
    run.first = first, run.next = code, run.end = code ? code + length : NULL, run.slot_count = program->slot_count;
    if (plan(&run, 1) >= (code ? 2 : 1) * PARALLEL_WORK) { /* a loop pays for its barriers on every trip */
        int threads = thread_count();
        if (threads < 0)
            return -1;
        if (threads > 1)
            plan(&run, threads);
    }
    int status = code ? execute_loop(&run) : is_profiling() ? execute_profiled(frame, &run) : execute(&run);
    frame->completed = first + run.completed;
    if (status < 0 || run.completed == count)
        return status;
    PyErr_Format(PyExc_RuntimeError, "%U was given an index out of range, or another value that it cannot take",
                 PyTuple_GET_ITEM(program->constants, run.launches[run.completed].name));
    return -1;
}

/* Takes back the writes to inputs, latest first, and leaves the exception as it is. */
static void undo(Frame *frame)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    for (int i = frame->completed - 1; i >= 0; i--) {
        int position = frame->program->launches[i].undo;
        if (position >= 0 && run_launches(frame, position, 1, NULL, 0) < 0)
            PyErr_WriteUnraisable((PyObject *)frame->program);
    }
    PyErr_Restore(type, value, traceback);
}

static PyObject *int_tuple(Frame *frame, const int32_t *slots, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(frame->slots[slots[i]]);
        if (number)
            PyTuple_SET_ITEM(tuple, i, number);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* `allocator(sizes, strides)` is the public route. It also raises torch's own error when the direct one has failed. */
static PyObject *allocate(Frame *frame, PyObject *allocator, int dtype, int ndim, const int32_t *dims)
{
    if (ndim > TENSOR_MAX_DIMS)
        return PyErr_Format(PyExc_RuntimeError, "a compiled graph cannot make a tensor of %d dims", ndim);
    int64_t shape[2 * TENSOR_MAX_DIMS];
    uint64_t elements = 1;
    for (int i = 0; i < ndim; i++) {
        shape[i] = frame->slots[dims[i]];
        shape[ndim + i] = frame->slots[dims[ndim + i]];
        elements += (uint64_t)(shape[i] - 1) * shape[ndim + i];
    }
    void *tensor;
    if (dtype >= 0 && torch.empty_strided(ndim, shape, shape + ndim, dtype, 0, 0, &tensor) == 0) {
        PyObject *object = torch.wrap(tensor);
        torch.delete_tensor(tensor);
        TensorView view;
        int readable = object && elements >= HUGE_PAGE / 2 ? tensor_view_read(object, &view) : 0;
        if (readable < 0)
            Py_CLEAR(object);
        else if (readable && view.data)
            prefer_huge_pages(view.data, elements * view.itemsize);
        return object;
    }
    return PyObject_CallFunction(allocator, "NN", int_tuple(frame, dims, ndim), int_tuple(frame, dims + ndim, ndim));
}

static inline PyObject *value_of(Frame *frame, int32_t value)
{
    return value < 0 ? PyTuple_GET_ITEM(frame->program->constants, ~value) : frame->objects[value];
}

static PyObject *pack(Frame *frame, int kind, const int32_t *values, int count)
{
    PyObject *sequence = kind == LIST ? PyList_New(count) : PyTuple_New(count);
    for (int i = 0; sequence && i < count; i++)
        PySequence_Fast_ITEMS(sequence)[i] = Py_NewRef(value_of(frame, values[i]));
    return sequence;
}

static PyObject *call(Frame *frame, PyObject *function, PyObject *keywords, const int32_t *values, int count)
{
    PyObject *arguments[count + 1];
    for (int i = 0; i < count; i++)
        arguments[i] = value_of(frame, values[i]);
    return PyObject_Vectorcall(function, arguments, count - (keywords ? PyTuple_GET_SIZE(keywords) : 0), keywords);
}

/* `prediction` is a dtype's code, and a function that copies or refuses a tensor that is not as predicted. */
static PyObject *expect(Frame *frame, PyObject *tensor, PyObject *prediction, int ndim, const int32_t *dims, int count)
{
    TensorView view;
    int status = tensor_view_read(tensor, &view);
    if (status < 0)
        return NULL;
    bool same = status && view.ndim == ndim && view.dtype == PyLong_AsLong(PyTuple_GET_ITEM(prediction, 0));
    for (int i = 0; same && i < count; i++)
        same = i < ndim ? view.sizes[i] == frame->slots[dims[i]]
                        : view.strides[i - ndim] == frame->slots[dims[i]] || view.sizes[i - ndim] < 2;
    if (same)
        return Py_NewRef(tensor);
    return PyObject_CallFunction(PyTuple_GET_ITEM(prediction, 1), "ONN", tensor, int_tuple(frame, dims, ndim),
                                 int_tuple(frame, dims + ndim, count - ndim));
}

/* Puts a new object in a register. True if making it has failed. */
static inline bool put(PyObject **place, PyObject *object)
{
    Py_XSETREF(*place, object);
    return !object;
}

static int read_tensor(int operation, PyObject *tensor, int detail, int64_t *slot)
{
    TensorView view;
    bool writing = operation == POINTER && detail;
    int status = writing ? tensor_view_read_for_writing(tensor, &view) : tensor_view_read(tensor, &view);
    if (status < 0)
        return -1;
    bool usable = status && (operation == POINTER || detail < view.ndim);
    if (usable && operation == POINTER && !view.data) { /* only an empty tensor may have no memory */
        usable = false;
        for (int dim = 0; dim < view.ndim; dim++)
            usable |= view.sizes[dim] == 0;
    }
    if (!usable) {
        PyErr_SetString(PyExc_RuntimeError, "a compiled kernel needs an ordinary tensor, with its data in memory");
        return -1;
    }
    *slot = operation == POINTER ? (intptr_t)view.data : (operation == SIZE ? view.sizes : view.strides)[detail];
    return 0;
}

/* Each instruction is its operation, its number of operands, and the operands. */
static PyObject *interpret(Frame *frame)
{
    int64_t *slots = frame->slots;
    PyObject **objects = frame->objects, **constants = PySequence_Fast_ITEMS(frame->program->constants);
    for (const int32_t *next = frame->program->code;;) {
        const int32_t operation = next[0], count = next[1], *x = next + 2;
        bool failed = false;
        int32_t distance = 0;
        switch (operation) {
        case RETURN:
            return pack(frame, TUPLE, x, count);
        case RUN:
            failed = run_launches(frame, x[0], x[1], NULL, 0) < 0;
            break;
        case NATIVE:
            if (!is_profiling()) { /* the profiler sees each launch if the loop runs here */
                failed = run_launches(frame, x[0], x[1], x + 3, x[2]) < 0;
                distance = x[2];
            }
            break;
        case UNLESS:
            distance = slots[x[0]] < slots[x[1]] ? 0 : x[2];
            break;
        case AGAIN:
            if (++slots[x[0]] % TRIPS_PER_TURN == 0)
                PyEval_RestoreThread(PyEval_SaveThread());
            failed = look_for_signals() < 0;
            distance = x[1];
            break;
        case FLAG:
            slots[x[0]] = *(const char *)(intptr_t)slots[x[1]] != 0;
            break;
        case CALL: {
            PyObject *keywords = x[2] < 0 ? NULL : constants[x[2]];
            failed = put(objects + x[0], call(frame, constants[x[1]], keywords, x + 3, count - 3));
            break;
        }
        case TUPLE:
        case LIST:
            failed = put(objects + x[0], pack(frame, operation, x + 1, count - 1));
            break;
        case EXPECT:
            failed = put(objects + x[0], expect(frame, objects[x[0]], constants[x[1]], x[2], x + 3, count - 3));
            break;
        case ALLOCATE:
            failed = put(objects + x[0], allocate(frame, constants[x[1]], x[2], (count - 3) / 2, x + 3));
            break;
        case RELEASE:
            for (int i = 0; i < count; i++)
                Py_CLEAR(objects[x[i]]);
            break;
        case ARENA:
            failed = take_block(&frame->arena, Py_MAX(slots[x[1]], CACHE_LINE)) < 0;
            slots[x[0]] = (intptr_t)frame->arena.memory;
            break;
        case POINTER:
        case SIZE:
        case STRIDE:
            failed = read_tensor(operation, objects[x[1]], x[2], slots + x[0]) < 0;
            break;
        case INT:
            failed = (slots[x[0]] = PyLong_AsLongLong(objects[x[1]])) == -1 && PyErr_Occurred();
            break;
        case FLOAT: {
            double number = PyFloat_AsDouble(objects[x[1]]);
            memcpy(slots + x[0], &number, sizeof number);
            failed = number == -1 && PyErr_Occurred();
            break;
        }
        case BOX:
            failed = put(objects + x[0], PyLong_FromLongLong(slots[x[1]]));
            break;
        default:
            slots[x[0]] = arithmetic(operation, slots[x[1]], slots[x[2]]);
        }
        if (failed)
            return NULL;
        next = x + count + distance;
    }
}

static PyObject *program_call(PyObject *self, PyObject *const *inputs, size_t flags, PyObject *keywords)
{
    Program *program = (Program *)self;
    if (keywords || PyVectorcall_NARGS(flags) != program->input_count)
        return PyErr_Format(PyExc_TypeError, "this graph takes %zd inputs, by position", program->input_count);
    int64_t small[256];
    size_t bytes = (program->slot_count + program->object_count) * sizeof(int64_t) + program->launch_count;
    int64_t *registers = bytes <= sizeof small ? small : PyMem_Malloc(bytes);
    if (!registers)
        return PyErr_NoMemory();
    PyObject **objects = (PyObject **)(registers + program->slot_count);
    Frame frame = {program, registers, objects, (char *)(objects + program->object_count)};
    memcpy(registers, program->initial_slots, program->slot_count * sizeof(int64_t));
    for (Py_ssize_t i = 0; i < program->object_count; i++)
        objects[i] = i < program->input_count ? Py_NewRef(inputs[i]) : NULL;

    uint64_t guard[8];
    if (program->skipped_keys)
        key_guard.enter(guard, program->skipped_keys);
    PyObject *outputs = interpret(&frame);
    if (program->skipped_keys)
        key_guard.leave(guard);
    if (!outputs)
        undo(&frame);

    give_back(frame.arena);
    for (Py_ssize_t i = 0; i < program->object_count; i++)
        Py_XDECREF(objects[i]);
    if (registers != small)
        PyMem_Free(registers);
    return outputs;
}

static PyObject *program_new(PyTypeObject *type, PyObject *parts, PyObject *keywords)
{
    PyObject *code, *arguments, *launches, *slots, *constants;
    Py_ssize_t input_count, object_count;
    unsigned long long skipped_keys;
    if (!PyArg_ParseTuple(parts, "SSSSO!nnK", &code, &arguments, &launches, &slots, &PyTuple_Type, &constants,
                          &input_count, &object_count, &skipped_keys))
        return NULL;
    Program *program = (Program *)type->tp_alloc(type, 0);
    if (!program)
        return NULL;
    program->vectorcall = program_call;
    program->parts = Py_NewRef(parts);
    program->constants = constants;
    program->code = (const int32_t *)PyBytes_AS_STRING(code);
    program->arguments = (const int32_t *)PyBytes_AS_STRING(arguments);
    program->launches = (const Launch *)PyBytes_AS_STRING(launches);
    program->initial_slots = (const int64_t *)PyBytes_AS_STRING(slots);
    program->input_count = input_count;
    program->object_count = object_count;
    program->skipped_keys = skipped_keys;
    program->slot_count = PyBytes_GET_SIZE(slots) / sizeof(int64_t);
    program->launch_count = PyBytes_GET_SIZE(launches) / sizeof(Launch);
    return (PyObject *)program;
}

static int program_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Program *)self)->parts);
    return 0;
}

static void program_dealloc(PyObject *self)
{
    Program *program = (Program *)self;
    PyObject_GC_UnTrack(self);
    if (program->weak_references)
        PyObject_ClearWeakRefs(self);
    if (program->launch_count) /* they may be large only for this program's sake */
        free_idle_blocks();
    Py_XDECREF(program->parts);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framejit.compiler.runtime._launcher.Program",
    .tp_doc = "A compiled graph. Call it with the graph's inputs to get a tuple of its outputs.",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = program_new,
    .tp_dealloc = program_dealloc,
    .tp_traverse = program_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Program, vectorcall),
    .tp_weaklistoffset = offsetof(Program, weak_references),
};

static PyObject *connect_to_torch(PyObject *module, PyObject *arguments)
{
    PyObject *threading, *allocation, *guard;
    if (!PyArg_ParseTuple(arguments, "SSSOOO!UO", &threading, &allocation, &guard, &get_thread_count, &deliver_signals,
                          &PyDict_Type, &profiler_globals, &profiler_flag, &profiler_range))
        return NULL;
    if (PyBytes_GET_SIZE(threading) != sizeof openmp || PyBytes_GET_SIZE(allocation) != sizeof torch ||
        PyBytes_GET_SIZE(guard) != sizeof key_guard)
        return PyErr_Format(PyExc_ValueError, "the tables of addresses have the wrong sizes");
    memcpy(&openmp, PyBytes_AS_STRING(threading), sizeof openmp);
    memcpy(&torch, PyBytes_AS_STRING(allocation), sizeof torch);
    memcpy(&key_guard, PyBytes_AS_STRING(guard), sizeof key_guard);
    Py_INCREF(arguments); /* kept for good */
    Py_RETURN_NONE;
}

static PyObject *idle_bytes(PyObject *module, PyObject *unused)
{
    size_t total = 0;
    for (int i = 0; i < idle_count; i++)
        total += idle[i].size;
    return PyLong_FromSize_t(total);
}

static PyMethodDef functions[] = {
    {"connect", connect_to_torch, METH_VARARGS, "Say where torch's threads, allocator, dispatcher and profiler are."},
    {"idle_bytes", idle_bytes, METH_NOARGS, "How much memory is being kept for later calls."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_launcher", NULL, -1, functions};

PyMODINIT_FUNC PyInit__launcher(void)
{
    PyObject *module = tensor_view_init() < 0 ? NULL : create_module(&definition);
    if (module && PyModule_AddType(module, &ProgramType) < 0)
        Py_CLEAR(module);
    return module;
}
