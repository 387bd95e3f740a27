/* Runs a compiled graph: a flat program that allocates tensors, launches runs of kernels and calls back into Python.
 *
 * program.py writes the programs, and nothing here checks them. A call has two register files: `objects`, which starts
 * with the inputs, and `slots`, which holds the addresses, sizes and scalars that kernels read.
 */
#include <Python.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>

#include "support/tensor_view.h"

#define CACHE_LINE 64
#define PARALLEL_WORK 32768 /* eager's threshold, so that a forked child starts threads only where eager would */
#define SHARED_WORK 4096    /* enough to divide once the threads are running anyway */

/* What torch provides. The C functions are NULL where it lacks them. */
static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*thread_number)(void);
    int (*team_size)(void);
    int32_t (*empty_strided)(int64_t ndim, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                             int32_t device_type, int32_t device_index, void **tensor);
    PyObject *(*wrap)(void *tensor);
    int32_t (*delete_tensor)(void *tensor);
} torch;
static PyObject *get_thread_count, *profiler_globals, *profiler_flag, *profiler_range;

/* ---- Memory for arenas and scratch ----
 *
 * Fresh pages cost a fault each, so blocks are kept between calls and shared by all programs. The GIL guards them. */

#define IDLE_BLOCKS 16
#define LARGEST_KEPT ((size_t)256 << 20)
#define HUGE_PAGE ((size_t)2 << 20)

typedef struct {
    char *memory;
    size_t size;
} Block;

static Block idle[IDLE_BLOCKS];
static int idle_count;

static Block remove_idle(int position)
{
    Block block = idle[position];
    idle[position] = idle[--idle_count];
    return block;
}

static int take_block(Block *block, size_t size)
{
    int best = -1;
    for (int i = 0; i < idle_count; i++)
        if (idle[i].size >= size && (best < 0 || idle[i].size < idle[best].size))
            best = i;
    if (best >= 0) {
        *block = remove_idle(best);
        return 0;
    }
    if (idle_count) /* the new block replaces one, so there are never more than were in use at once */
        free(remove_idle(idle_count - 1).memory);
    void *memory;
    if (posix_memalign(&memory, size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, size)) {
        PyErr_NoMemory();
        return -1;
    }
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE)
        madvise(memory, size - size % HUGE_PAGE, MADV_HUGEPAGE);
#endif
    *block = (Block){memory, size};
    return 0;
}

static void give_back(Block block)
{
    if (block.memory && block.size <= LARGEST_KEPT && idle_count < IDLE_BLOCKS)
        idle[idle_count++] = block;
    else
        free(block.memory);
}

/* ---- Running kernels ---- */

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
    Worker worker = {.barrier = torch.barrier, .shared_scratch = run->scratch};
    if (run->scratch)
        worker.private_scratch = run->scratch + run->shared_bytes + thread * run->private_bytes;
    Mode previous = SKIPPED;
    for (int i = 0; i < run->count; i++) {
        Mode mode = run->modes[i];
        if (mode == SKIPPED)
            continue;
        if (previous != SKIPPED && (previous == TOGETHER || mode == TOGETHER))
            torch.barrier();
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
    int thread = torch.thread_number(), granted = torch.team_size();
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
            torch.parallel(team_member, run, run->threads, 0);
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

static int thread_count(void)
{
    if (!torch.parallel)
        return 1;
    PyObject *count = PyObject_CallNoArgs(get_thread_count);
    int threads = count ? (int)PyLong_AsLong(count) : -1;
    Py_XDECREF(count);
    return threads;
}

/* ---- Programs ---- */

/* program.py has the operands of each. */
enum { RETURN, RUN, CALL, ALLOCATE, RELEASE, ARENA, POINTER, SIZE, STRIDE, INT, FLOAT, BOX, ADD, MUL, DIV, MOD, MIN, MAX };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *parts; /* the constructor's arguments, which own all that the fields below point to */
    PyObject *constants;
    const int32_t *code, *arguments;
    const Launch *launches;
    const int64_t *initial_slots;
    Py_ssize_t input_count, object_count, slot_count, launch_count;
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

static int run_launches(Frame *frame, int first, int count)
{
    Program *program = frame->program;
    Run run = {program->launches + first, count, frame->slots, program->arguments, frame->modes};
    if (plan(&run, 1) >= PARALLEL_WORK) {
        int threads = thread_count();
        if (threads < 0)
            return -1;
        if (threads > 1)
            plan(&run, threads);
    }
    bool profiling = PyDict_GetItem(profiler_globals, profiler_flag) == Py_True;
    int status = profiling ? execute_profiled(frame, &run) : execute(&run);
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
        if (position >= 0 && run_launches(frame, position, 1) < 0)
            PyErr_WriteUnraisable((PyObject *)frame->program);
    }
    PyErr_Restore(type, value, traceback);
}

static PyObject *int_tuple(const int64_t *numbers, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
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
    int64_t shape[2 * TENSOR_MAX_DIMS];
    for (int i = 0; i < 2 * ndim; i++)
        shape[i] = frame->slots[dims[i]];
    void *tensor;
    if (dtype >= 0 && torch.empty_strided(ndim, shape, shape + ndim, dtype, 0, 0, &tensor) == 0) {
        PyObject *object = torch.wrap(tensor);
        torch.delete_tensor(tensor);
        return object;
    }
    return PyObject_CallFunction(allocator, "NN", int_tuple(shape, ndim), int_tuple(shape + ndim, ndim));
}

static PyObject *object_tuple(Frame *frame, const int32_t *registers, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(frame->objects[registers[i]]));
    return tuple;
}

/* The function returns a tuple, whose items go to consecutive registers. */
static int call(Frame *frame, PyObject *function, int first_result, const int32_t *registers, int count)
{
    PyObject *arguments = object_tuple(frame, registers, count);
    PyObject *results = arguments ? PyObject_Call(function, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    if (!results)
        return -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(results); i++)
        frame->objects[first_result + i] = Py_NewRef(PyTuple_GET_ITEM(results, i));
    Py_DECREF(results);
    return 0;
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

/* As Python's, except that it wraps around, and that dividing by an empty size gives 0. */
static int64_t arithmetic(int operation, int64_t left, int64_t right)
{
    switch (operation) {
    case ADD:
        return (int64_t)((uint64_t)left + (uint64_t)right);
    case MUL:
        return (int64_t)((uint64_t)left * (uint64_t)right);
    case DIV:
        return right > 0 ? left / right - (left % right < 0) : 0;
    case MOD:
        return right > 0 ? left % right + (left % right < 0 ? right : 0) : 0;
    case MIN:
        return Py_MIN(left, right);
    default:
        return Py_MAX(left, right);
    }
}

/* Each instruction is its operation, its number of operands, and the operands. */
static PyObject *interpret(Frame *frame)
{
    int64_t *slots = frame->slots;
    PyObject **objects = frame->objects, *constants = frame->program->constants;
    for (const int32_t *next = frame->program->code;; next += 2 + next[1]) {
        const int32_t operation = next[0], count = next[1], *x = next + 2;
        bool failed = false;
        switch (operation) {
        case RETURN:
            return object_tuple(frame, x, count);
        case RUN:
            failed = run_launches(frame, x[0], x[1]) < 0;
            break;
        case CALL:
            failed = call(frame, PyTuple_GET_ITEM(constants, x[0]), x[1], x + 2, count - 2) < 0;
            break;
        case ALLOCATE:
            failed = !(objects[x[0]] = allocate(frame, PyTuple_GET_ITEM(constants, x[1]), x[2], (count - 3) / 2, x + 3));
            break;
        case RELEASE:
            Py_CLEAR(objects[x[0]]);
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
            failed = !(objects[x[0]] = PyLong_FromLongLong(slots[x[1]]));
            break;
        default:
            slots[x[0]] = arithmetic(operation, slots[x[1]], slots[x[2]]);
        }
        if (failed)
            return NULL;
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

    PyObject *outputs = interpret(&frame);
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
    if (!PyArg_ParseTuple(parts, "SSSSO!nn", &code, &arguments, &launches, &slots, &PyTuple_Type, &constants,
                          &input_count, &object_count))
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
    while (program->launch_count && idle_count) /* they may be large only for this program's sake */
        free(remove_idle(0).memory);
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
    PyObject *addresses;
    if (!PyArg_ParseTuple(arguments, "SOO!UO", &addresses, &get_thread_count, &PyDict_Type, &profiler_globals,
                          &profiler_flag, &profiler_range))
        return NULL;
    if (PyBytes_GET_SIZE(addresses) != sizeof torch)
        return PyErr_Format(PyExc_ValueError, "expected %zu bytes of addresses", sizeof torch);
    memcpy(&torch, PyBytes_AS_STRING(addresses), sizeof torch);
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
    {"connect", connect_to_torch, METH_VARARGS, "Say where torch's threads, allocator and profiler are."},
    {"idle_bytes", idle_bytes, METH_NOARGS, "How much memory is being kept for later calls."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_launcher", NULL, -1, functions};

PyMODINIT_FUNC PyInit__launcher(void)
{
    PyObject *module = tensor_view_init() < 0 ? NULL : PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &ProgramType) < 0)
        Py_CLEAR(module);
    return module;
}
