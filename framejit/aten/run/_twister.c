/* Bernoulli draws from torch's CPU generator, a Mersenne Twister, with its words made a vector at a time. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "support/threads.h"

#define WORDS 624
#define SHIFT 397
#define LANES 4

/* The start of what `Generator.get_state` gives. */
typedef struct {
    uint64_t seed;
    int32_t left; /* one more than the words not yet used */
    int32_t seeded;
    uint64_t next;
    uint64_t words[WORDS];
} State;

typedef uint32_t Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define TWISTED(word, following, distant) \
    ((distant) ^ ((((word) & 0x80000000u) | ((following) & 0x7fffffffu)) >> 1) ^ (-((following) & 1u) & 0x9908b0dfu))
#define AT(words, position) (*(Vector *)((words) + (position)))

/* `words` has room for two rounds, so that the new one follows on without wrapping around. */
static void next_round(uint32_t *words)
{
    for (int i = 0; i < WORDS; i += LANES)
        AT(words, WORDS + i) = TWISTED(AT(words, i), AT(words, i + 1), AT(words, i + SHIFT));
    memcpy(words, words + WORDS, WORDS * sizeof *words);
}

static void temper(const uint32_t *words, uint32_t *tempered)
{
    for (int i = 0; i < WORDS; i += LANES) {
        Vector word = AT(words, i);
        word ^= word >> 11;
        word ^= word << 7 & 0x9d2c5680u;
        word ^= word << 15 & 0xefc60000u;
        AT(tempered, i) = word ^ word >> 18;
    }
}

/* Two words, the high one first, give the 53 bits of a uniform double. */
static void draw(State *state, uint8_t *out, size_t count, double probability)
{
    const uint64_t threshold = (uint64_t)ceil(probability * 0x1p53);
    uint32_t words[2 * WORDS], buffer[1 + WORDS], *tempered = buffer + 1;
    Py_ssize_t next = state->left == 1 ? WORDS : (Py_ssize_t)state->next;
    for (int i = 0; i < WORDS; i++)
        words[i] = (uint32_t)state->words[i];
    temper(words, tempered);
    while (count) {
        if (next >= WORDS - 1) {
            tempered[-1] = tempered[WORDS - 1]; /* a pair may straddle two rounds */
            next -= WORDS;
            next_round(words);
            temper(words, tempered);
        }
        size_t pairs = Py_MIN((size_t)(WORDS - next) / 2, count);
        const uint32_t *pair = tempered + next;
        for (size_t i = 0; i < pairs; i++)
            out[i] = ((uint64_t)(pair[2 * i] & 0x1fffffu) << 32 | pair[2 * i + 1]) < threshold;
        out += pairs, count -= pairs, next += 2 * pairs;
    }
    for (int i = 0; i < WORDS; i++)
        state->words[i] = words[i];
    state->next = next;
    state->left = WORDS - next + 1;
}

static void *address_of(PyObject *tensor)
{
    PyObject *number = tensor ? PyObject_CallMethod(tensor, "data_ptr", NULL) : NULL;
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return address;
}

/* The GIL is held from reading the state to writing it, so no other thread can begin a draw in between. */
static PyObject *bernoulli(PyObject *module, PyObject *args)
{
    PyObject *generator, *mask, *result = NULL;
    Py_ssize_t count;
    double probability;
    if (!PyArg_ParseTuple(args, "OOnd", &generator, &mask, &count, &probability))
        return NULL;
#ifdef Py_GIL_DISABLED
    Py_RETURN_FALSE;
#endif
    PyObject *before = NULL, *after = NULL;
    uint8_t *out = address_of(mask);
    State *old = out ? address_of(before = PyObject_CallMethod(generator, "get_state", NULL)) : NULL;
    if (old) {
        State new = *old;
        draw(&new, out, count, probability);
        /* A draw that was already under way, without the GIL, may have taken some of these words. */
        State *current = address_of(after = PyObject_CallMethod(generator, "get_state", NULL));
        if (current && !memcmp(current, old, sizeof new)) {
            *current = new;
            result = PyObject_CallMethod(generator, "set_state", "(O)", after);
        }
    }
    int is_drawn = result != NULL;
    Py_XDECREF(result);
    Py_XDECREF(before);
    Py_XDECREF(after);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_drawn);
}

static PyMethodDef functions[] = {
    {"bernoulli", bernoulli, METH_VARARGS, "Fill a dense bool tensor of so many elements, and say whether it did."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_twister", NULL, -1, functions};

PyMODINIT_FUNC PyInit__twister(void)
{
    return create_module(&definition);
}
