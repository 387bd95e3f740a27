/* What the guards compare. Each function returns 1 or 0, or -1 with an exception set. */
#ifndef FRAMEJIT_CHECKS_H
#define FRAMEJIT_CHECKS_H

#include "support/threads.h"
#include "torch_internals/switch_reader.h"
#include "torch_internals/tensor_view.h"

/* The class instructions.Weak: inside a constant, it stands for the very object that it refers to. */
static PyTypeObject *weak_type;

/* A new reference, or NULL without an exception if the object is gone. */
static PyObject *referent(PyObject *reference)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *object;
    PyWeakref_GetRef(reference, &object);
    return object;
#else
    PyObject *object = PyWeakref_GET_OBJECT(reference);
    return object == Py_None ? NULL : Py_NewRef(object);
#endif
}

static int same_constant(PyObject *expected, PyObject *value);

/* Whether iterating gives the constants in the tuple `expected`. Steals `iterator`, which may be NULL on error. */
static int yields_constants(PyObject *expected, PyObject *iterator)
{
    int same = iterator ? 1 : -1;
    for (Py_ssize_t i = 0; same == 1 && i < PyTuple_GET_SIZE(expected); i++) {
        PyObject *item = PyIter_Next(iterator);
        same = item ? same_constant(PyTuple_GET_ITEM(expected, i), item) : PyErr_Occurred() ? -1 : 0;
        Py_XDECREF(item);
    }
    Py_XDECREF(iterator);
    return same;
}

static int same_attributes(PyObject *expected, PyObject *value, const char *const *names)
{
    int same = 1;
    for (; same == 1 && *names; names++) {
        PyObject *left = PyObject_GetAttrString(expected, *names);
        PyObject *right = left ? PyObject_GetAttrString(value, *names) : NULL;
        same = right ? same_constant(left, right) : -1;
        Py_XDECREF(left);
        Py_XDECREF(right);
    }
    return same;
}

static int same_items(PyObject *expected, PyObject *value)
{
    if (Py_EnterRecursiveCall(" in a guard"))
        return -1;
    int same = PyTuple_GET_SIZE(expected) == PyTuple_GET_SIZE(value);
    for (Py_ssize_t i = 0; same == 1 && i < PyTuple_GET_SIZE(expected); i++)
        same = same_constant(PyTuple_GET_ITEM(expected, i), PyTuple_GET_ITEM(value, i));
    Py_LeaveRecursiveCall();
    return same;
}

/* Stricter than ==, which takes 1 for True and 0.0 for -0.0, and finds no NaN equal to itself. */
static int same_constant(PyObject *expected, PyObject *value)
{
    if (expected == value)
        return 1;
    if (Py_IS_TYPE(expected, weak_type)) {
        PyObject *object = referent(expected);
        Py_XDECREF(object);
        return object == value;
    }
    if (!Py_IS_TYPE(value, Py_TYPE(expected)))
        return 0;
    if (PyLong_Check(value) || PyUnicode_Check(value))
        return PyObject_RichCompareBool(expected, value, Py_EQ);
    if (PyTuple_Check(value))
        return same_items(expected, value);
    if (PyFloat_Check(value))
        return !memcmp(&((PyFloatObject *)expected)->ob_fval, &((PyFloatObject *)value)->ob_fval, sizeof(double));
    if (PyComplex_Check(value))
        return !memcmp(&((PyComplexObject *)expected)->cval, &((PyComplexObject *)value)->cval, sizeof(Py_complex));
    if (PySlice_Check(value) || PyRange_Check(value))
        return same_attributes(expected, value, (const char *const[]){"start", "stop", "step", NULL});
    if (PyFrozenSet_CheckExact(value)) {
        /* Traced code can see the order of iteration, so it counts. */
        if (PySet_GET_SIZE(expected) != PySet_GET_SIZE(value))
            return 0;
        PyObject *items = PySequence_Tuple(expected);
        int same = items ? yields_constants(items, PyObject_GetIter(value)) : -1;
        Py_XDECREF(items);
        return same;
    }
    return PyObject_RichCompareBool(expected, value, Py_EQ);
}

/* -1, without an exception, for anything but a list, tuple, dict or set. */
static Py_ssize_t stored_length(PyObject *value)
{
    if (PyDict_Check(value))
        return PyDict_GET_SIZE(value);
    if (PyList_Check(value) || PyTuple_Check(value))
        return Py_SIZE(value);
    return PyAnySet_Check(value) ? PySet_GET_SIZE(value) : -1;
}

static int has_keys(PyObject *expected, PyObject *value)
{
    if (!PyDict_Check(value) || PyDict_GET_SIZE(value) != PyTuple_GET_SIZE(expected))
        return 0;
    if (PyTuple_GET_SIZE(expected) == 0)
        return 1;
    if (!PyDict_CheckExact(value) && PyODict_Check(value))
        return yields_constants(expected, PyODict_Type.tp_iter(value));
    PyObject *key;
    Py_ssize_t position = 0;
    int same = 1;
    Py_BEGIN_CRITICAL_SECTION(value);
    for (Py_ssize_t i = 0; same == 1 && i < PyTuple_GET_SIZE(expected); i++) {
        key = PyDict_Next(value, &position, &key, NULL) ? Py_NewRef(key) : NULL;
        same = key ? same_constant(PyTuple_GET_ITEM(expected, i), key) : 0;
        Py_XDECREF(key);
    }
    Py_END_CRITICAL_SECTION();
    return same;
}

/* `expected` holds dtype, device, requires_grad, is_inference, ndim, the dispatch keys to allow, the sizes and the
 * strides. A size or stride of -1 matches any. */
static int tensor_matches(const int64_t *expected, PyObject *tensor)
{
    TensorView view;
    int is_plain = tensor_view_read_allowing(tensor, &view, expected[5]);
    if (is_plain != 1)
        return is_plain;
    if (view.dtype != expected[0] || view.device != expected[1] || view.requires_grad != expected[2] ||
        view.is_inference != expected[3] || view.ndim != expected[4])
        return 0;
    const int64_t *sizes = expected + 6, *strides = sizes + view.ndim;
    for (int64_t i = 0; i < view.ndim; i++)
        if ((sizes[i] != view.sizes[i] && sizes[i] >= 0) || (strides[i] != view.strides[i] && strides[i] >= 0))
            return 0;
    return 1;
}

typedef struct {
    uintptr_t start, end;
    bool is_written;
} Extent;

static int compare_starts(const void *left, const void *right)
{
    uintptr_t a = ((const Extent *)left)->start, b = ((const Extent *)right)->start;
    return (a > b) - (a < b);
}

/* The addresses that a tensor's elements span; empty if it has none. 0, or -1 with an exception set. */
static int find_memory(PyObject *tensor, Extent *extent)
{
    TensorView view;
    int is_plain = tensor_view_read(tensor, &view);
    if (is_plain == 0)
        PyErr_SetString(PyExc_TypeError, "only plain tensors have an address range");
    if (is_plain != 1)
        return -1;
    int64_t span = view.data != NULL;
    for (int64_t i = 0; span && i < view.ndim; i++)
        span = view.sizes[i] ? span + (view.sizes[i] - 1) * view.strides[i] : 0;
    extent->start = (uintptr_t)view.data;
    extent->end = extent->start + span * view.itemsize;
    return 0;
}

static bool written_extent_meets_another(Extent *extents, Py_ssize_t count)
{
    qsort(extents, count, sizeof *extents, compare_starts);
    uintptr_t end_of_any = 0, end_of_written = 0;
    for (const Extent *extent = extents; extent < extents + count; extent++) {
        if (extent->start == extent->end)
            continue;
        if (extent->start < (extent->is_written ? end_of_any : end_of_written))
            return true;
        end_of_any = Py_MAX(end_of_any, extent->end);
        if (extent->is_written)
            end_of_written = Py_MAX(end_of_written, extent->end);
    }
    return false;
}

/* Whether one of the first `written` tensors meets any other in memory.
 * `chosen` picks them from `values`; if it is NULL, they are the first `count`. */
static int any_meet(PyObject *const *values, const int64_t *chosen, Py_ssize_t count, Py_ssize_t written)
{
    Extent *extents = PyMem_New(Extent, count);
    if (!extents) {
        PyErr_NoMemory();
        return -1;
    }
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        extents[i].is_written = i < written;
        status = find_memory(values[chosen ? chosen[i] : i], &extents[i]);
    }
    if (status == 0)
        status = written_extent_meets_another(extents, count);
    PyMem_Free(extents);
    return status;
}

/* Whether one of the first `written` of the chosen values is the same object as any other. */
static int any_repeats(PyObject *const *values, const int64_t *chosen, Py_ssize_t count, Py_ssize_t written)
{
    int bits = 3;
    while ((Py_ssize_t)1 << bits < 4 * written)
        bits++;
    size_t size = (size_t)1 << bits;
    PyObject **table = PyMem_Calloc(size, sizeof *table); /* a hash set of the written ones */
    if (!table) {
        PyErr_NoMemory();
        return -1;
    }
    bool repeats = false;
    for (Py_ssize_t i = 0; !repeats && i < count; i++) {
        PyObject *value = values[chosen[i]];
        size_t place = (uintptr_t)value * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
        while (table[place] && table[place] != value)
            place = (place + 1) % size;
        repeats = table[place];
        if (i < written)
            table[place] = value;
    }
    PyMem_Free(table);
    return repeats;
}

/* The two halves of switches.all_codes. */
static PyObject *state_getters, *state_readers;

static int settings_are(PyObject *expected)
{
    uint32_t codes[MAX_SWITCHES];
    Py_ssize_t size = read_switches(state_getters, state_readers, codes);
    return size < 0 ? -1 : size == PyBytes_GET_SIZE(expected) && !memcmp(codes, PyBytes_AS_STRING(expected), size);
}

#endif
