/* The launcher's instructions. program.py has the operands of each. */
#ifndef FRAMEJIT_INSTRUCTIONS_H
#define FRAMEJIT_INSTRUCTIONS_H

#include <Python.h>

enum {
    RETURN, RUN, CALL, TUPLE, LIST, EXPECT, ALLOCATE, RELEASE, ARENA, POINTER, SIZE, STRIDE, INT, FLOAT, BOX,
    NATIVE, UNLESS, AGAIN, FLAG, ADD, MUL, DIV, MOD, MINIMUM, MAXIMUM
};

/* As Python's, except that it wraps around, and that dividing by an empty size gives 0. */
static inline int64_t arithmetic(int operation, int64_t left, int64_t right)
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
    case MINIMUM:
        return Py_MIN(left, right);
    default:
        return Py_MAX(left, right);
    }
}

#endif
