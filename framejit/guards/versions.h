/* The cache of one place in one function: its versions, oldest first. Part of _evaluator.c.
 *
 * The versions of one place mostly check the same things in the same order, up to a fork. So a search does not start
 * again after a failure: it rules out the versions that would fail at the same step, and takes the next one from where
 * it parts. Where many part at one step over one value, such as a string or a tensor's shape, that value's key rules
 * out all but those that expect it.
 */

#define MOST_VERSIONS 1024
#define NO_KEY (-1)

/* How a later version parts from an earlier one. */
typedef struct {
    int32_t steps, registers; /* that they have in common */
    int64_t key;              /* of what the later one expects there, if both then ask the same of the same value */
} Fork;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *on_miss;
    /* Both are replaced, never changed, so that searches may overlap. */
    PyObject *entries; /* a tuple of (program, function) */
    PyObject *forks;   /* bytes: the Fork of version j from version i is at i * count + j. NULL while there is none. */
    Py_ssize_t most_registers, hits;
    PyObject *weak_references;
} Cache;

#define PROGRAM_AT(entries, i) ((Program *)PyTuple_GET_ITEM(PyTuple_GET_ITEM(entries, i), 0))

static int64_t key_of_tensor(int64_t dtype, int64_t ndim, const int64_t *sizes)
{
    uint64_t key = dtype * 64 + ndim;
    for (int64_t i = 0; i < ndim; i++) {
        if (sizes[i] < 0)
            return NO_KEY;
        key = key * 1000003 + sizes[i];
    }
    return key;
}

static int64_t key_of_constant(PyObject *value)
{
    bool is_plain = PyUnicode_CheckExact(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value);
    return is_plain && !(PyFloat_CheckExact(value) && isnan(PyFloat_AS_DOUBLE(value))) ? PyObject_Hash(value) : NO_KEY;
}

/* A check fails if this and `actual_key` both exist and differ. */
static int64_t expected_key(const Step *step)
{
    switch (step->op) {
    case CHECK_TYPE:
    case CHECK_IS:
    case CHECK_LENGTH: return step->number;
    case CHECK_EQUALS: return key_of_constant(step->operand);
    case CHECK_TENSOR: return key_of_tensor(NUMBERS(step->found)[0], NUMBERS(step->found)[4], NUMBERS(step->found) + 6);
    default: return NO_KEY;
    }
}

static int64_t actual_key(const Step *step, PyObject *const *base)
{
    TensorView view;
    switch (step->op) {
    case CHECK_TYPE: return (intptr_t)Py_TYPE(SUBJECT);
    case CHECK_IS: return (intptr_t)SUBJECT;
    case CHECK_LENGTH: return stored_length(SUBJECT);
    case CHECK_EQUALS: return key_of_constant(SUBJECT);
    case CHECK_TENSOR:
        if ((intptr_t)Py_TYPE(SUBJECT) == step->number && tensor_view_read_unchecked(SUBJECT, &view) == 1)
            return key_of_tensor(view.dtype, view.ndim, view.sizes);
        PyErr_Clear();
        return NO_KEY;
    default: return NO_KEY;
    }
}

/* It may say no where it cannot tell, and runs none of the user's code. */
static bool same_operand(PyObject *left, PyObject *right)
{
    if (left == right || !Py_IS_TYPE(left, Py_TYPE(right)))
        return left == right;
    if (Py_IS_TYPE(left, weak_type)) {
        PyObject *objects[] = {referent(left), referent(right)};
        Py_XDECREF(objects[0]);
        Py_XDECREF(objects[1]);
        return objects[0] && objects[0] == objects[1];
    }
    if (PyTuple_CheckExact(left)) {
        bool same = PyTuple_GET_SIZE(left) == PyTuple_GET_SIZE(right);
        for (Py_ssize_t i = 0; same && i < PyTuple_GET_SIZE(left); i++)
            same = same_operand(PyTuple_GET_ITEM(left, i), PyTuple_GET_ITEM(right, i));
        return same;
    }
    bool is_plain = key_of_constant(left) != NO_KEY || PyBytes_CheckExact(left);
    return (is_plain || !strcmp(Py_TYPE(left)->tp_name, "torch.device")) && same_constant(left, right) == 1;
}

static bool same_step(const Step *left, const Step *right)
{
    if (left->op != right->op || left->subject != right->subject)
        return false;
    if (left->op != READ_ITEM && left->number != right->number)
        return false;
    bool has_bytes = left->op == CHECK_TENSOR || left->op == CHECK_SETTINGS;
    return has_bytes ? same_operand(left->found, right->found) : same_operand(left->operand, right->operand);
}

static Fork find_fork(const Program *earlier, const Program *later)
{
    Fork fork = {0, 0, NO_KEY};
    for (; fork.steps < Py_MIN(earlier->step_count, later->step_count); fork.steps++) {
        const Step *one = earlier->steps + fork.steps, *other = later->steps + fork.steps;
        if (!same_step(one, other)) {
            if (one->op == other->op && one->subject == other->subject)
                fork.key = expected_key(other);
            break;
        }
        fork.registers += one->op <= READ_CALL;
    }
    return fork;
}

/* Marks the versions after `failed` that cannot pass either, given its step that has failed. */
static void rule_out(const Fork *forks, Py_ssize_t failed, Py_ssize_t count, Py_ssize_t step, int64_t key, bool *is_out)
{
    bool has_key = key != NO_KEY;
    for (Py_ssize_t i = failed + 1; i < count; i++) {
        const Fork fork = forks[i];
        is_out[i] |= (fork.steps > step) | ((fork.steps == step) & has_key & (fork.key != NO_KEY) & (fork.key != key));
    }
}

/* 1 with `outputs` open and `*entry` a new reference, 0 if no version passes, -1 with an exception set. */
static int cache_search(Cache *self, PyObject *const *slots, Py_ssize_t slot_count, PyObject **entry, Values *outputs)
{
    Values registers;
    PyObject *entries = NULL, *table = NULL;
    Py_BEGIN_CRITICAL_SECTION(self);
    if (values_open(&registers, self->most_registers) == 0)
        entries = Py_NewRef(self->entries), table = Py_XNewRef(self->forks);
    Py_END_CRITICAL_SECTION();
    if (!entries)
        return -1;
    Py_ssize_t count = PyTuple_GET_SIZE(entries), first_step = 0;
    bool is_out[MOST_VERSIONS], has_failed = false;
    int status = 0;
    for (Py_ssize_t i = 0; i < count;) {
        Program *program = PROGRAM_AT(entries, i);
        Py_ssize_t passed = run_steps(program, first_step, slots, slot_count, &registers);
        bool is_dead = PyList_GET_SIZE(program->deaths);
        if (passed == program->step_count && !is_dead) {
            note_pass(program, registers.items);
            status = values_pick(outputs, registers.items, program->outputs) < 0 ? -1 : 1;
            *entry = status == 1 ? Py_NewRef(PyTuple_GET_ITEM(entries, i)) : NULL;
            break;
        }
        if ((status = absorb_exception()) < 0)
            break;
        if (!has_failed)
            memset(is_out, 0, count);
        has_failed = true;
        const Fork *forks = (const Fork *)PyBytes_AS_STRING(table) + i * count;
        if (!is_dead)
            rule_out(forks, i, count, passed, actual_key(program->steps + passed, registers.items), is_out);
        const bool *next = memchr(is_out + i + 1, false, count - i - 1);
        if (!next)
            break;
        i = next - is_out;
        Fork common = forks[i].steps <= passed ? forks[i] : (Fork){0};
        first_step = common.steps;
        while (registers.count > common.registers)
            Py_DECREF(registers.items[--registers.count]);
    }
    values_close(&registers);
    Py_DECREF(entries);
    Py_XDECREF(table);
    return status;
}

static PyObject *cache_call(PyObject *object, PyObject *const *slots, size_t flagged_count, PyObject *keywords)
{
    Cache *self = (Cache *)object;
    PyObject *entry;
    Values outputs;
    int status = cache_search(self, slots, PyVectorcall_NARGS(flagged_count), &entry, &outputs);
    if (status != 1)
        return status < 0 ? NULL : PyObject_Vectorcall(self->on_miss, slots, flagged_count, keywords);
    ADD_TO(self->hits, 1);
    ADD_TO(((Program *)PyTuple_GET_ITEM(entry, 0))->hits, 1);
    PyObject *result = PyObject_Vectorcall(PyTuple_GET_ITEM(entry, 1), outputs.items, outputs.count, NULL);
    values_close(&outputs);
    Py_DECREF(entry);
    return result;
}

static PyObject *cache_find(Cache *self, PyObject *const *slots, Py_ssize_t slot_count)
{
    PyObject *entry;
    Values outputs;
    int status = cache_search(self, slots, slot_count, &entry, &outputs);
    if (status != 1)
        return status < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *found = Py_BuildValue("ON", PyTuple_GET_ITEM(entry, 1), values_to_tuple(&outputs));
    Py_DECREF(entry);
    return found;
}

static PyObject *cache_clear(Cache *self, PyObject *unused)
{
    Py_BEGIN_CRITICAL_SECTION(self);
    Py_SETREF(self->entries, PyTuple_New(0));
    Py_END_CRITICAL_SECTION();
    Py_RETURN_NONE;
}

/* Keeps the versions whose programs are alive and are not `dropped`, and puts `added` after them. Either may be NULL.
 * A new version never takes a call from an older one, since checkpointing must run the same code again. */
static PyObject *rebuild_locked(Cache *self, PyObject *added, PyObject *dropped)
{
    Py_ssize_t old_count = PyTuple_GET_SIZE(self->entries), kept[MOST_VERSIONS], kept_count = 0, most_registers = 0;
    for (Py_ssize_t i = 0; i < old_count; i++) {
        Program *program = PROGRAM_AT(self->entries, i);
        if ((PyObject *)program != dropped && (added || !PyList_GET_SIZE(program->deaths)))
            kept[kept_count++] = i;
    }
    Py_ssize_t count = kept_count + (added != NULL);
    if (count > MOST_VERSIONS)
        return PyErr_Format(PyExc_ValueError, "a cache holds at most %d versions", MOST_VERSIONS);
    /* A collection could run code that changes the entries halfway. */
    int was_collecting = PyGC_Disable();
    PyObject *entries = PyTuple_New(count), *table = PyBytes_FromStringAndSize(NULL, count * count * sizeof(Fork));
    if (was_collecting)
        PyGC_Enable();
    if (!entries || !table) {
        Py_XDECREF(entries);
        Py_XDECREF(table);
        return NULL;
    }
    Fork *forks = (Fork *)PyBytes_AS_STRING(table);
    const Fork *old_forks = old_count ? (Fork *)PyBytes_AS_STRING(self->forks) : NULL;
    for (Py_ssize_t j = 0; j < count; j++) {
        PyTuple_SET_ITEM(entries, j, Py_NewRef(j < kept_count ? PyTuple_GET_ITEM(self->entries, kept[j]) : added));
        most_registers = Py_MAX(most_registers, PROGRAM_AT(entries, j)->register_count);
        for (Py_ssize_t i = 0; i < j; i++)
            forks[i * count + j] = j < kept_count ? old_forks[kept[i] * old_count + kept[j]]
                                                  : find_fork(PROGRAM_AT(entries, i), PROGRAM_AT(entries, j));
    }
    self->most_registers = most_registers;
    Py_XSETREF(self->forks, table);
    Py_SETREF(self->entries, entries);
    Py_RETURN_NONE;
}

static PyObject *cache_rebuild(Cache *self, PyObject *added, PyObject *dropped)
{
    PyObject *result;
    Py_BEGIN_CRITICAL_SECTION(self);
    result = rebuild_locked(self, added, dropped);
    Py_END_CRITICAL_SECTION();
    return result;
}

static PyObject *cache_add(Cache *self, PyObject *entry)
{
    PyObject *program, *function;
    return PyArg_ParseTuple(entry, "O!O", &program_type, &program, &function) ? cache_rebuild(self, entry, NULL) : NULL;
}

static PyObject *cache_remove(Cache *self, PyObject *program)
{
    return cache_rebuild(self, NULL, program);
}

static PyObject *cache_prune(Cache *self, PyObject *unused)
{
    return cache_rebuild(self, NULL, NULL);
}

static PyObject *cache_list_entries(Cache *self, void *unused)
{
    PyObject *entries;
    Py_BEGIN_CRITICAL_SECTION(self);
    entries = Py_NewRef(self->entries);
    Py_END_CRITICAL_SECTION();
    PyObject *list = PySequence_List(entries);
    Py_DECREF(entries);
    return list;
}

static PyObject *cache_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    PyObject *on_miss;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O", (char *[]){"on_miss", NULL}, &on_miss))
        return NULL;
    Cache *self = (Cache *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = cache_call;
    self->on_miss = Py_NewRef(on_miss);
    self->entries = PyTuple_New(0);
    return (PyObject *)self;
}

static int cache_traverse(Cache *self, visitproc visit, void *arg)
{
    Py_VISIT(self->on_miss);
    Py_VISIT(self->entries);
    return 0;
}

static int cache_break_cycles(Cache *self)
{
    Py_SETREF(self->on_miss, Py_NewRef(Py_None));
    Py_SETREF(self->entries, PyTuple_New(0));
    return 0;
}

static void cache_dealloc(Cache *self)
{
    PyObject_GC_UnTrack(self);
    Py_TRASHCAN_BEGIN(self, cache_dealloc) /* a long function is a long chain of caches */
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->on_miss);
    Py_DECREF(self->entries);
    Py_XDECREF(self->forks);
    Py_TYPE(self)->tp_free(self);
    Py_TRASHCAN_END
}

static PyTypeObject cache_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framejit.guards._evaluator.SegmentCache",
    .tp_basicsize = sizeof(Cache),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = cache_new,
    .tp_dealloc = (destructor)cache_dealloc,
    .tp_traverse = (traverseproc)cache_traverse,
    .tp_clear = (inquiry)cache_break_cycles,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Cache, vectorcall),
    .tp_weaklistoffset = offsetof(Cache, weak_references),
    .tp_methods = (PyMethodDef[]){{"add", (void *)cache_add, METH_VARARGS},
                                  {"find", (void *)cache_find, METH_FASTCALL},
                                  {"remove", (void *)cache_remove, METH_O},
                                  {"prune", (void *)cache_prune, METH_NOARGS},
                                  {"clear", (void *)cache_clear, METH_NOARGS},
                                  {NULL}},
    .tp_members = (PyMemberDef[]){{"hits", T_PYSSIZET, offsetof(Cache, hits)}, {NULL}},
    .tp_getset = (PyGetSetDef[]){{"entries", (getter)cache_list_entries}, {NULL}},
};
