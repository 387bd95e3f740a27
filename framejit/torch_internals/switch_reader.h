/* Reads torch's switches in a few nanoseconds each, as torch_internals/switches.py describes them. */
#ifndef FRAMEJIT_SWITCH_READER_H
#define FRAMEJIT_SWITCH_READER_H

#include <Python.h>
#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#define MAX_SWITCHES 64

/* switches.Returns */
enum { RETURNS_BYTE, RETURNS_COUNT, RETURNS_ORDER, RETURNS_FLUSHING };

typedef struct {
    uintptr_t returns, function, arguments[3];
} Getter;

typedef struct {
    int32_t backends[16]; /* room for more than the five that torch has */
} AttentionOrder;

static inline bool flushes_subnormals(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_stmxcsr() & 0x8040; /* arithmetic on a subnormal number can take a hundred cycles */
#else
    volatile double smallest = DBL_MIN;
    return smallest / 2 == 0;
#endif
}

static inline uint32_t call_getter(const Getter *getter)
{
    const uintptr_t *arguments = getter->arguments;
    if (getter->returns == RETURNS_BYTE)
        return ((uint8_t (*)(uintptr_t, uintptr_t, uintptr_t))getter->function)(arguments[0], arguments[1],
                                                                                arguments[2]);
    if (getter->returns == RETURNS_COUNT)
        return ((int (*)(void))getter->function)() > 1;
    if (getter->returns == RETURNS_FLUSHING)
        return flushes_subnormals();
    AttentionOrder order = ((AttentionOrder (*)(uintptr_t))getter->function)(arguments[0]);
    uint32_t code = 0;
    for (int i = 0; i < 5; i++)
        code |= (uint32_t)order.backends[i] << 4 * i;
    return code;
}

/* One code for each Getter in the bytes `getters`, then one for each `function(argument)` in the tuple `readers`.
 * Returns how many bytes it wrote, or -1 with an exception set. */
static inline Py_ssize_t read_switches(PyObject *getters, PyObject *readers, uint32_t codes[MAX_SWITCHES])
{
    Py_ssize_t count = PyBytes_GET_SIZE(getters) / sizeof(Getter);
    if (count + PyTuple_GET_SIZE(readers) > MAX_SWITCHES) {
        PyErr_Format(PyExc_ValueError, "more than %d switches", MAX_SWITCHES);
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++)
        codes[i] = call_getter((const Getter *)PyBytes_AS_STRING(getters) + i);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(readers); i++) {
        PyObject *reader = PyTuple_GET_ITEM(readers, i);
        PyObject *number = PyObject_CallOneArg(PyTuple_GET_ITEM(reader, 0), PyTuple_GET_ITEM(reader, 1));
        if (!number)
            return -1;
        codes[count++] = (uint32_t)PyLong_AsLong(number);
        Py_DECREF(number);
    }
    return count * sizeof *codes;
}

#endif
