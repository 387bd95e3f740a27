/* switch_reader.h, for Python. */
#define PY_SSIZE_T_CLEAN
#include "support/threads.h"
#include "torch_internals/switch_reader.h"

static PyObject *read_codes(PyObject *module, PyObject *arguments)
{
    PyObject *getters, *readers;
    if (!PyArg_ParseTuple(arguments, "SO!", &getters, &PyTuple_Type, &readers))
        return NULL;
    uint32_t codes[MAX_SWITCHES];
    Py_ssize_t size = read_switches(getters, readers, codes);
    return size < 0 ? NULL : PyBytes_FromStringAndSize((const char *)codes, size);
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framejit.torch_internals._switch_reader",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"read", read_codes, METH_VARARGS}, {NULL}},
};

PyMODINIT_FUNC PyInit__switch_reader(void)
{
    return create_module(&module_definition);
}
