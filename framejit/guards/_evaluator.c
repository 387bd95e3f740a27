/* Runs guard programs, and the cache that picks a compiled segment by them. instructions.py writes the programs. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "guards/checks.h"

/* The order of instructions.GuardOp. Each read fills the next register. */
typedef enum {
    READ_SLOT, READ_CONSTANT, READ_WEAK, READ_ITEM, READ_ITEM_AT, READ_DICT, READ_MEMBER, READ_CLASS_ATTRIBUTE,
    READ_CALL,
    CHECK_TYPE, CHECK_IS, CHECK_PRESENT, CHECK_EQUALS, CHECK_LENGTH, CHECK_KEYS, CHECK_SAME, CHECK_DIFFERENT,
    CHECK_TENSOR, CHECK_UNALIASED, CHECK_APART, CHECK_OVERLAPPING, CHECK_SETTINGS,
} Op;

typedef struct {
    Op op;
    int32_t subject;   /* a register, or a slot */
    int64_t number;    /* a second register, a length or an address; for READ_ITEM, the version of the dict last read */
    PyObject *operand; /* borrowed from Program.instructions */
    PyObject *found;   /* borrowed: what READ_ITEM found at that version, or the bytes that a check expects */
    const char *ahead; /* memory that a later step is likely to read: see lookahead.h */
} Step;

#define STEP_BYTES_AHEAD 4096

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Step *steps;
    Py_ssize_t step_count, register_count;
    PyObject *instructions; /* a tuple of (op, subject, number, operand) */
    PyObject *outputs;      /* bytes that hold registers as int64 */
    PyObject *deaths;       /* a list that grows when an object dies whose address the program holds */
    Py_ssize_t hits;
    size_t passes;
} Program;

static PyTypeObject program_type;
static PyObject *missing;

#define NUMBERS(bytes) ((const int64_t *)PyBytes_AS_STRING(bytes))
#define NUMBER_COUNT(bytes) (PyBytes_GET_SIZE(bytes) / (Py_ssize_t)sizeof(int64_t))

/* Owned references, on the C stack while they are few. */
#define INLINE_VALUES 32
#define VALUES_AHEAD 48
typedef struct {
    PyObject **items;
    Py_ssize_t count;
    PyObject *inline_items[INLINE_VALUES];
} Values;

static int values_open(Values *values, Py_ssize_t capacity)
{
    values->count = 0;
    values->items = capacity <= INLINE_VALUES ? values->inline_items : PyMem_New(PyObject *, capacity);
    return values->items ? 0 : (PyErr_NoMemory(), -1);
}

static void values_close(Values *values)
{
    for (Py_ssize_t i = 0; i < values->count; i++) {
        if (i + VALUES_AHEAD < values->count)
            __builtin_prefetch(values->items[i + VALUES_AHEAD], 1);
        Py_DECREF(values->items[i]);
    }
    if (values->items != values->inline_items)
        PyMem_Free(values->items);
}

/* Opens `picked` with the registers that the bytes `chosen` name. */
static int values_pick(Values *picked, PyObject *const *registers, PyObject *chosen)
{
    if (values_open(picked, NUMBER_COUNT(chosen)) < 0)
        return -1;
    for (; picked->count < NUMBER_COUNT(chosen); picked->count++)
        picked->items[picked->count] = Py_NewRef(registers[NUMBERS(chosen)[picked->count]]);
    return 0;
}

/* Closes `values`. */
static PyObject *values_to_tuple(Values *values)
{
    PyObject *tuple = PyTuple_New(values->count);
    for (Py_ssize_t i = 0; tuple && i < values->count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(values->items[i]));
    values_close(values);
    return tuple;
}

/* ---- Reads. Each gives a new reference, or NULL (with or without an exception) to fail the guards. */

static PyObject *read_item(PyObject *container, PyObject *index)
{
    if (PyDict_Check(container)) {
#if PY_VERSION_HEX >= 0x030D0000
        PyObject *item;
        return PyDict_GetItemRef(container, index, &item) ? item : Py_NewRef(missing);
#else
        PyObject *item = PyDict_GetItemWithError(container, index);
        return item ? Py_NewRef(item) : PyErr_Occurred() ? NULL : Py_NewRef(missing);
#endif
    }
    if (!(PyList_Check(container) || PyTuple_Check(container)) || !PyLong_Check(index))
        return NULL;
    Py_ssize_t position = PyNumber_AsSsize_t(index, NULL), length = Py_SIZE(container);
    if (position < 0)
        position += length;
#ifdef Py_GIL_DISABLED
    if (PyList_Check(container) && position >= 0 && position < length)
        return PyList_GetItemRef(container, position);
#endif
    return Py_NewRef(position >= 0 && position < length ? PySequence_Fast_GET_ITEM(container, position) : missing);
}

static inline PyObject *read_constant_item(Step *step, PyObject *container)
{
#if PY_VERSION_HEX < 0x030C0000
    /* No two states of any dicts share a version, so an unchanged one needs no look-up. */
    if (PyDict_Check(container)) {
        int64_t version = (int64_t)((PyDictObject *)container)->ma_version_tag;
        if (version == step->number)
            return Py_NewRef(step->found);
        PyObject *item = read_item(container, step->operand);
        step->number = item ? version : 0;
        step->found = item;
        return item;
    }
#endif
    return read_item(container, step->operand);
}

static PyObject *read_dict(PyObject *object)
{
#if PY_VERSION_HEX >= 0x030C0000
    if (PyType_Check(object))
        return PyType_GetDict((PyTypeObject *)object);
#endif
    return PyObject_GenericGetDict(object, NULL);
}

static PyObject *read_member(PyObject *object, PyObject *descriptor)
{
    descrgetfunc get = Py_TYPE(descriptor)->tp_descr_get;
    PyObject *value = get ? get(descriptor, object, (PyObject *)Py_TYPE(object)) : NULL;
    if (value || !get)
        return value;
    if (!PyErr_ExceptionMatches(PyCell_Check(object) ? PyExc_ValueError : PyExc_AttributeError))
        return NULL;
    PyErr_Clear();
    return Py_NewRef(missing);
}

static PyObject *read_class_attribute(PyObject *type, PyObject *name)
{
    if (!PyType_Check(type))
        return NULL;
#ifdef Py_GIL_DISABLED
    PyObject *value = _PyType_LookupRef((PyTypeObject *)type, name);
#else
    PyObject *value = Py_XNewRef(_PyType_Lookup((PyTypeObject *)type, name));
#endif
    return value ? value : Py_NewRef(missing);
}

static PyObject *read_call(PyObject *const *registers, PyObject *call)
{
    Values arguments;
    if (values_pick(&arguments, registers, PyTuple_GET_ITEM(call, 1)) < 0)
        return NULL;
    PyObject *result = PyObject_Vectorcall(PyTuple_GET_ITEM(call, 0), arguments.items, arguments.count, NULL);
    values_close(&arguments);
    return result;
}

/* ---- Programs */

static int check_meeting(const Step *step, PyObject *const *registers)
{
    int meet = (step->op == CHECK_UNALIASED ? any_repeats : any_meet)(registers, NUMBERS(step->operand),
                                                                     NUMBER_COUNT(step->operand), step->number);
    return meet < 0 ? -1 : meet == (step->op == CHECK_OVERLAPPING);
}

/* Steals `value`, and gives what the dict `copies` has for its address, if anything. */
static PyObject *copy_or_itself(PyObject *copies, PyObject *value)
{
    PyObject *address = value ? PyLong_FromVoidPtr(value) : NULL;
    PyObject *copy = address ? PyDict_GetItem(copies, address) : NULL;
    Py_XDECREF(address);
    if (copy || !address)
        Py_XSETREF(value, Py_XNewRef(copy));
    return value;
}

/* Runs from step `first`, whose predecessors have filled the open `registers`, and returns the position of the step
 * that fails, or the number of steps. An exception may be set if one fails. `copies` may be NULL. */
static inline __attribute__((always_inline)) Py_ssize_t
run_steps_on(Program *program, Py_ssize_t first, PyObject *const *slots, Py_ssize_t slot_count, Values *registers,
             PyObject *copies)
{
    PyObject **const base = registers->items, **next = base + registers->count;
    Step *step = program->steps + first, *const end = program->steps + program->step_count;
#define SUBJECT (base[step->subject])
#define READ(value) if ((*next = copies ? copy_or_itself(copies, (value)) : (value))) { next++; continue; } break
#define CHECK(condition) if (condition) continue; break
    for (; step < end; step++) {
        __builtin_prefetch(__atomic_load_n(&step->ahead, __ATOMIC_RELAXED));
        __builtin_prefetch((const char *)step + STEP_BYTES_AHEAD);
        switch (step->op) {
        case READ_SLOT: READ(step->subject < slot_count ? Py_NewRef(slots[step->subject]) : NULL);
        case READ_CONSTANT: READ(Py_NewRef(step->operand));
        case READ_WEAK: READ(referent(step->operand));
        case READ_ITEM: READ(read_constant_item(step, SUBJECT));
        case READ_ITEM_AT: READ(read_item(SUBJECT, base[step->number]));
        case READ_DICT: READ(read_dict(SUBJECT));
        case READ_MEMBER: READ(read_member(SUBJECT, step->operand));
        case READ_CLASS_ATTRIBUTE: READ(read_class_attribute(SUBJECT, step->operand));
        case READ_CALL: READ(read_call(base, step->operand));
        case CHECK_TYPE: CHECK((intptr_t)Py_TYPE(SUBJECT) == step->number);
        case CHECK_IS: CHECK((intptr_t)SUBJECT == step->number);
        case CHECK_PRESENT: CHECK(SUBJECT != missing);
        case CHECK_EQUALS: CHECK(SUBJECT == step->operand || same_constant(step->operand, SUBJECT) == 1);
        case CHECK_LENGTH: CHECK(stored_length(SUBJECT) == step->number);
        case CHECK_KEYS: CHECK(has_keys(step->operand, SUBJECT) == 1);
        case CHECK_SAME: CHECK(SUBJECT == base[step->number]);
        case CHECK_DIFFERENT: CHECK(SUBJECT != base[step->number]);
        case CHECK_TENSOR:
            /* The type's address says nothing once the type has died. */
            CHECK((intptr_t)Py_TYPE(SUBJECT) == step->number && !PyList_GET_SIZE(program->deaths) &&
                  tensor_matches(NUMBERS(step->found), SUBJECT) == 1);
        case CHECK_UNALIASED:
        case CHECK_APART:
        case CHECK_OVERLAPPING: CHECK(check_meeting(step, base) == 1);
        case CHECK_SETTINGS: CHECK(settings_are(step->found) == 1);
        }
        break;
    }
    registers->count = next - base;
    return step - program->steps;
}

static Py_ssize_t run_steps(Program *program, Py_ssize_t first, PyObject *const *slots, Py_ssize_t slot_count,
                            Values *registers)
{
    return run_steps_on(program, first, slots, slot_count, registers, NULL);
}

/* An ordinary exception only fails the guards. Returns -1 if one has to go on, as an interrupt does. */
static int absorb_exception(void)
{
    if (!PyErr_Occurred())
        return 0;
    if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError) ||
        PyErr_ExceptionMatches(PyExc_RecursionError))
        return -1;
    PyErr_Clear();
    return 0;
}

/* 1 with `outputs` open, 0 if a guard fails, -1 with an exception set. */
static int program_run(Program *program, PyObject *const *slots, Py_ssize_t slot_count, Values *outputs)
{
    Values registers;
    if (values_open(&registers, program->register_count) < 0)
        return -1;
    int status;
    if (run_steps(program, 0, slots, slot_count, &registers) < program->step_count || PyList_GET_SIZE(program->deaths))
        status = absorb_exception();
    else
        status = values_pick(outputs, registers.items, program->outputs) < 0 ? -1 : 1;
    values_close(&registers);
    return status;
}

static PyObject *program_call(PyObject *self, PyObject *const *slots, size_t flagged_count, PyObject *keywords)
{
    Values outputs;
    int status = program_run((Program *)self, slots, PyVectorcall_NARGS(flagged_count), &outputs);
    return status < 0 ? NULL : status ? values_to_tuple(&outputs) : Py_NewRef(Py_None);
}

static PyObject *program_run_to_failure(Program *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count < 1 || !PyDict_Check(arguments[0]))
        return PyErr_Format(PyExc_TypeError, "run_to_failure takes a dict of copies, and then the slots");
    Values registers;
    if (values_open(&registers, self->register_count) < 0)
        return NULL;
    Py_ssize_t passed = run_steps_on(self, 0, arguments + 1, count - 1, &registers, arguments[0]);
    if (absorb_exception() < 0) {
        values_close(&registers);
        return NULL;
    }
    return Py_BuildValue("nN", passed, values_to_tuple(&registers));
}

static PyObject *program_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    PyObject *instructions, *outputs, *deaths;
    if (!PyArg_ParseTuple(arguments, "O!SO!", &PyTuple_Type, &instructions, &outputs, &PyList_Type, &deaths))
        return NULL;
    Program *self = (Program *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = program_call;
    self->instructions = Py_NewRef(instructions);
    self->outputs = Py_NewRef(outputs);
    self->deaths = Py_NewRef(deaths);
    self->steps = PyMem_Calloc(PyTuple_GET_SIZE(instructions), sizeof(Step));
    if (!self->steps) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (; self->step_count < PyTuple_GET_SIZE(instructions); self->step_count++) {
        Step *step = &self->steps[self->step_count];
        int op;
        long long number;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(instructions, self->step_count), "iiLO", &op, &step->subject, &number,
                              &step->operand)) {
            Py_DECREF(self);
            return NULL;
        }
        step->op = op;
        step->number = number;
        step->ahead = (const char *)step;
        if (op == CHECK_TENSOR || op == CHECK_SETTINGS)
            step->found = PyTuple_GET_ITEM(step->operand, 0); /* the rest is there to explain a failure */
        self->register_count += op <= READ_CALL;
    }
    return (PyObject *)self;
}

/* Like a tuple, a program is immutable and needs no tp_clear: a cycle through it passes through something mutable. */
static int program_traverse(Program *self, visitproc visit, void *arg)
{
    Py_VISIT(self->instructions);
    Py_VISIT(self->deaths);
    return 0;
}

static void program_dealloc(Program *self)
{
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->steps);
    Py_DECREF(self->instructions);
    Py_DECREF(self->outputs);
    Py_DECREF(self->deaths);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *program_is_dead(Program *self, void *unused)
{
    return PyBool_FromLong(PyList_GET_SIZE(self->deaths));
}

static PyTypeObject program_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framejit.guards._evaluator.Program",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = program_new,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_traverse = (traverseproc)program_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Program, vectorcall),
    .tp_methods = (PyMethodDef[]){{"run_to_failure", (void *)program_run_to_failure, METH_FASTCALL}, {NULL}},
    .tp_members = (PyMemberDef[]){{"instructions", T_OBJECT, offsetof(Program, instructions), READONLY},
                                  {"hits", T_PYSSIZET, offsetof(Program, hits), READONLY},
                                  {NULL}},
    .tp_getset = (PyGetSetDef[]){{"is_dead", (getter)program_is_dead}, {NULL}},
};

#include "guards/lookahead.h"
#include "guards/versions.h"

/* ---- The module */

static PyObject *set_markers(PyObject *module, PyObject *arguments)
{
    if (!PyArg_ParseTuple(arguments, "OO!", &missing, &PyType_Type, &weak_type))
        return NULL;
    Py_INCREF(arguments); /* kept for good */
    Py_RETURN_NONE;
}

static PyObject *set_settings(PyObject *module, PyObject *arguments)
{
    PyObject *getters, *readers;
    if (!PyArg_ParseTuple(arguments, "SO!", &getters, &PyTuple_Type, &readers))
        return NULL;
    Py_XSETREF(state_getters, Py_NewRef(getters));
    Py_XSETREF(state_readers, Py_NewRef(readers));
    Py_RETURN_NONE;
}

static PyObject *tensors_meet(PyObject *module, PyObject *arguments)
{
    PyObject *tensors;
    Py_ssize_t written;
    if (!PyArg_ParseTuple(arguments, "O!n", &PyTuple_Type, &tensors, &written))
        return NULL;
    int meet = any_meet(PySequence_Fast_ITEMS(tensors), NULL, PyTuple_GET_SIZE(tensors), written);
    return meet < 0 ? NULL : PyBool_FromLong(meet);
}

/* What the method gives for `arguments`, a tensor and a dim. A plain tensor's is read without torch's parser. */
static PyObject *extent_at(PyObject *const *arguments, Py_ssize_t count, const char *method, bool is_stride)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "%s_at takes a tensor and a dim", method);
    TensorView view;
    int is_plain = tensor_view_read(arguments[0], &view);
    Py_ssize_t dim = is_plain < 0 ? -1 : PyLong_AsSsize_t(arguments[1]);
    if (is_plain == 1 && dim >= 0 && dim < view.ndim)
        return PyLong_FromLongLong((is_stride ? view.strides : view.sizes)[dim]);
    if (PyErr_Occurred())
        return NULL;
    return PyObject_CallMethod((PyObject *)tensor_base_type, method, "OO", arguments[0], arguments[1]);
}

static PyObject *size_at(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    return extent_at(arguments, count, "size", false);
}

static PyObject *stride_at(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    return extent_at(arguments, count, "stride", true);
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framejit.guards._evaluator",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"set_markers", set_markers, METH_VARARGS},
                                 {"set_settings", set_settings, METH_VARARGS},
                                 {"size_at", (void *)size_at, METH_FASTCALL},
                                 {"stride_at", (void *)stride_at, METH_FASTCALL},
                                 {"tensors_meet", tensors_meet, METH_VARARGS},
                                 {NULL}},
};

PyMODINIT_FUNC PyInit__evaluator(void)
{
    if (tensor_view_init() < 0)
        return NULL;
    PyObject *module = create_module(&module_definition);
    if (module && (PyModule_AddType(module, &program_type) < 0 || PyModule_AddType(module, &cache_type) < 0))
        Py_CLEAR(module);
    return module;
}
