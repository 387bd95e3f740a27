/* Reads a tensor's metadata in a few nanoseconds, without torch's headers.
 *
 * torch_internals/tensor_layout.py finds where torch keeps each field and tests what it found. Where that fails, the same
 * fields come from torch's public attributes, more slowly. Call tensor_view_init() once, from the module's init.
 * Everything here needs the GIL, or an attached thread where there is none.
 */
#ifndef FRAMEJIT_TENSOR_VIEW_H
#define FRAMEJIT_TENSOR_VIEW_H

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define TENSOR_MAX_DIMS 64

/* Valid until the tensor changes or dies. Never copy one: `sizes` may point into it. */
typedef struct {
    char *data; /* the first element; NULL when there is no memory behind the tensor */
    int64_t ndim;
    const int64_t *sizes;
    const int64_t *strides; /* in elements */
    int dtype;              /* tensor_layout.dtype_code */
    int device;             /* tensor_layout.device_code */
    int itemsize;
    bool requires_grad;
    bool is_inference;
    bool is_copy_on_write; /* if so, `data` is for reading only */
    int64_t spill[2 * TENSOR_MAX_DIMS];
} TensorView;

/* The fields of tensor_layout.FieldOffsets, in order. */
static struct {
    int64_t impl, storage, ndim, storage_offset, dtype, device, keys, data, copy_on_write, inline_dims;
    uint64_t special_keys, dense_key, autograd_keys;
    bool (*requires_grad)(const void *impl);
} tensor_layout;

static bool tensor_layout_is_known;
static unsigned char tensor_itemsizes[256];
static PyTypeObject *tensor_base_type;
static PyObject *tensor_describe;

#define TENSOR_FIELD(type, base, field) (*(type *)((char *)(base) + tensor_layout.field))

/* 0, or -1 with an exception set. */
static inline int tensor_view_init(void)
{
    PyObject *module = PyImport_ImportModule("framejit.torch_internals.tensor_layout");
    PyObject *setup = module ? PyObject_CallMethod(module, "for_extension", NULL) : NULL;
    Py_XDECREF(module);
    PyObject *layout, *itemsizes;
    /* `setup` is never released: it keeps the type and the function alive. */
    if (!setup || !PyArg_ParseTuple(setup, "OOSS", &tensor_base_type, &tensor_describe, &layout, &itemsizes))
        return -1;
    tensor_layout_is_known = PyBytes_GET_SIZE(layout) == sizeof tensor_layout;
    if (tensor_layout_is_known) {
        memcpy(&tensor_layout, PyBytes_AS_STRING(layout), sizeof tensor_layout);
        memcpy(tensor_itemsizes, PyBytes_AS_STRING(itemsizes), sizeof tensor_itemsizes);
    }
    return 0;
}

static inline int tensor_view_read_publicly(PyObject *tensor, TensorView *view)
{
    PyObject *description = PyObject_CallOneArg(tensor_describe, tensor);
    if (!description)
        return -1;
    int is_plain = description != Py_None;
    if (is_plain) {
        const char *bytes = PyBytes_AS_STRING(description);
        int64_t head[7];
        memcpy(head, bytes, sizeof head);
        memcpy(view->spill, bytes + sizeof head, 2 * head[1] * sizeof(int64_t));
        view->data = (char *)(intptr_t)head[0];
        view->ndim = head[1];
        view->sizes = view->spill;
        view->strides = view->spill + head[1];
        view->dtype = (int)head[2];
        view->device = (int)head[3];
        view->itemsize = (int)head[4];
        view->requires_grad = head[5];
        view->is_inference = head[6];
        view->is_copy_on_write = false; /* data_ptr() has made it private */
    }
    Py_DECREF(description);
    return is_plain;
}

/* Fills `view` and returns 1 for a plain tensor (tensor_layout.is_plain_tensor); returns 0 for any other tensor, and
 * -1 with an exception set. The caller has made sure that `tensor` is a tensor. It may also have the `allowed_keys`. */
static inline int tensor_view_read_allowing(PyObject *tensor, TensorView *view, uint64_t allowed_keys)
{
    if (!tensor_layout_is_known)
        return tensor_view_read_publicly(tensor, view);
    const char *impl = TENSOR_FIELD(const char *, tensor, impl);
    if (!impl)
        return 0;
    uint64_t keys = TENSOR_FIELD(uint64_t, impl, keys);
    const char *storage = TENSOR_FIELD(const char *, impl, storage);
    const int64_t *dims = &TENSOR_FIELD(int64_t, impl, ndim);
    if ((keys & tensor_layout.special_keys & ~allowed_keys) || !(keys & tensor_layout.dense_key) || !storage ||
        dims[0] > TENSOR_MAX_DIMS)
        return 0;
    view->ndim = dims[0];
    bool is_inline = dims[0] <= tensor_layout.inline_dims;
    view->sizes = is_inline ? dims + 1 : (const int64_t *)(intptr_t)dims[1];
    view->strides = view->sizes + (is_inline ? tensor_layout.inline_dims : dims[0]);
    view->dtype = TENSOR_FIELD(uint8_t, impl, dtype);
    view->device = TENSOR_FIELD(uint16_t, impl, device);
    view->itemsize = tensor_itemsizes[view->dtype];
    char *data = TENSOR_FIELD(char *, storage, data);
    view->data = data ? data + TENSOR_FIELD(int64_t, impl, storage_offset) * view->itemsize : NULL;
    view->requires_grad = tensor_layout.requires_grad(impl);
    view->is_inference = !(keys & tensor_layout.autograd_keys);
    view->is_copy_on_write = TENSOR_FIELD(bool, storage, copy_on_write);
    return 1;
}

static inline int tensor_view_read_unchecked(PyObject *tensor, TensorView *view)
{
    return tensor_view_read_allowing(tensor, view, 0);
}

#define TENSOR_ADDRESSES 6

/* Where reading a plain tensor's view looks, for prefetching only. Returns how many addresses it has written. */
static inline int tensor_view_addresses(PyObject *tensor, const char **addresses)
{
    const char *impl = tensor_layout_is_known ? TENSOR_FIELD(const char *, tensor, impl) : NULL;
    if (!impl)
        return 0;
    const char *const *storage = &TENSOR_FIELD(const char *, impl, storage), *autograd = storage[1];
    const char *all[TENSOR_ADDRESSES] = {impl, impl + 64, impl + 128, impl + tensor_layout.keys,
                                         *storage + tensor_layout.data, autograd};
    memcpy(addresses, all, sizeof all);
    return TENSOR_ADDRESSES - !autograd;
}

/* `tensor_view_read_unchecked` for any object: 0 if it is not a tensor. */
static inline int tensor_view_read(PyObject *object, TensorView *view)
{
    return PyObject_TypeCheck(object, tensor_base_type) ? tensor_view_read_unchecked(object, view) : 0;
}

/* The same for a tensor that is about to be written to: memory that it shares lazily becomes its own first. */
static inline int tensor_view_read_for_writing(PyObject *object, TensorView *view)
{
    int status = tensor_view_read(object, view);
    return status == 1 && view->is_copy_on_write ? tensor_view_read_publicly(object, view) : status;
}

#endif
