/* Lets a long program fetch its objects before it needs them. Part of _evaluator.c.
 *
 * A model's guards visit thousands of objects, which its weights have pushed out of the caches since the last call.
 * Each leads to the next, so every visit would wait for memory. But they are nearly always the same objects. So now and
 * then a program that has passed notes their addresses in earlier steps, which prefetch them. A stale one is harmless.
 */

#define FEWEST_STEPS_TO_LOOK_AHEAD 512
#define STEPS_AHEAD 96
#define PASSES_PER_LESSON 64
#define MOST_ADDRESSES (2 + TENSOR_ADDRESSES)

/* What a step reads, besides what earlier steps have. `result` is the register that it fills, if it is a read. */
static int addresses_of_step(const Step *step, PyObject *const *registers, PyObject *result, const char **addresses)
{
    switch (step->op) {
    case CHECK_TENSOR:
        addresses[0] = (const char *)step->found;
        addresses[1] = PyBytes_AS_STRING(step->found) + PyBytes_GET_SIZE(step->found);
        return 2 + tensor_view_addresses(registers[step->subject], addresses + 2);
    case CHECK_EQUALS: {
        int count = 0;
        addresses[count++] = (const char *)step->operand;
        for (; PyTuple_Check(step->operand) && count <= Py_MIN(Py_SIZE(step->operand), 4); count++)
            addresses[count] = (const char *)PyTuple_GET_ITEM(step->operand, count - 1);
        return count;
    }
    case READ_CALL:
        addresses[0] = (const char *)&PyTuple_GET_ITEM(step->operand, 0);
        addresses[1] = PyBytes_AS_STRING(PyTuple_GET_ITEM(step->operand, 1));
        return 2;
    default:
        if (!result || result == missing)
            return 0;
        /* An instance keeps its dict just before itself, and a dict its version just after its head. */
        addresses[0] = (const char *)result - (PyDict_Check(result) ? 0 : 3 * sizeof(PyObject *));
        addresses[1] = (const char *)result + 3 * sizeof(PyObject *);
        return (uintptr_t)addresses[0] / 64 == (uintptr_t)addresses[1] / 64 ? 1 : 2;
    }
}

static void learn_addresses(Program *program, PyObject *const *registers)
{
    PyObject *const *next_result = registers;
    Py_ssize_t fetcher = 0;
    for (Py_ssize_t i = 0; i < program->step_count; i++) {
        const Step *step = program->steps + i;
        const char *addresses[MOST_ADDRESSES];
        int count = addresses_of_step(step, registers, step->op <= READ_CALL ? *next_result++ : NULL, addresses);
        fetcher = Py_MAX(fetcher, i - STEPS_AHEAD);
        for (int k = 0; k < count && fetcher < i; k++)
            __atomic_store_n(&program->steps[fetcher++].ahead, addresses[k], __ATOMIC_RELAXED);
    }
}

static inline void note_pass(Program *program, PyObject *const *registers)
{
    if (program->step_count >= FEWEST_STEPS_TO_LOOK_AHEAD && ADD_TO(program->passes, 1) % PASSES_PER_LESSON == 1)
        learn_addresses(program, registers);
}
