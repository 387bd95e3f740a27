"""Finds where torch keeps a tensor's metadata, for `tensor_view.h`, and offers a public route beside it.

No offset is assumed: each is searched for in tensors with known fields, and the result is tested on others.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from framejit.torch_internals.native import torch_function_address

MAX_DIMS = 64
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OBJECT_HEADER = object.__basicsize__
_IMPL_BYTES = 176  # no version of torch has a smaller TensorImpl
_STORAGE_BYTES = 72


class FieldOffsets(NamedTuple):
    """Byte offsets and dispatch key masks, in the order of the struct in `tensor_view.h`."""

    impl: int  # in the Python object
    storage: int  # this and the next five are in the TensorImpl
    ndim: int  # the sizes and strides follow it
    storage_offset: int
    dtype: int
    device: int
    keys: int
    data: int  # this and the next are in the StorageImpl
    copy_on_write: int
    inline_dims: int
    special_keys: int
    dense_key: int
    autograd_keys: int
    requires_grad: int  # the address of a function


def _key_bits(names: Iterable[str]) -> int:
    keys = [torch._C._parse_dispatch_key(name) for name in names]
    return functools.reduce(operator.or_, (torch._C.DispatchKeySet(key).raw_repr() for key in keys if key is not None))


def _keys_of(tensor: torch.Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


_DENSE_KEY = _key_bits(["Dense"])
_AUTOGRAD_KEYS = _key_bits(["ADInplaceOrView", "AutogradCPU"]) & ~_key_bits(["CPU"])
_AUTOCAST_KEYS = _key_bits(f"Autocast{device}" for device in ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1"))
# The bits below Dense name the device.
_SPECIAL_KEYS = (2**64 - 1) & ~(2 * _DENSE_KEY - 1 | _AUTOGRAD_KEYS | _AUTOCAST_KEYS)
WRAPPER_KEYS = _key_bits(["Python", "PythonTLSSnapshot"])


def is_plain_tensor(value: object, *, subclasses: bool = True) -> bool:
    """Whether `value` is a tensor whose data pointer, sizes and strides say all about its elements.

    Sparse, nested, quantised, lazily negated or conjugated tensors are not, nor are the wrappers of functorch and of
    subclasses with `__torch_dispatch__`. Other subclasses count if `subclasses` is true, and a Parameter always does.
    It runs no user code.
    """
    tensor: Any = value
    if not (type(value) in _PLAIN_TYPES or (subclasses and issubclass(type(value), torch._C.TensorBase))):
        return False
    with torch._C.DisableTorchFunction():
        if _keys_of(tensor) & (_SPECIAL_KEYS | _DENSE_KEY) != _DENSE_KEY:
            return False
        return torch._C._has_storage(tensor) and torch.Tensor.dim(tensor) <= MAX_DIMS


def is_readable_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `tensor_view.h` can read the metadata of a subclass with `__torch_dispatch__`, given `WRAPPER_KEYS`."""
    with torch._C.DisableTorchFunction():
        is_dense = _keys_of(tensor) & (_SPECIAL_KEYS & ~WRAPPER_KEYS | _DENSE_KEY) == _DENSE_KEY
        return is_dense and find_layout() is not None and torch._C._has_storage(tensor) and tensor.dim() <= MAX_DIMS


def is_plain_gradient(tensor: torch.Tensor) -> bool:
    """A faster `is_plain_tensor`, for a gradient that autograd has checked against the shape of a plain tensor."""
    return type(tensor) in _PLAIN_TYPES and _keys_of(tensor) & (_SPECIAL_KEYS | _DENSE_KEY) == _DENSE_KEY


_public_codes: dict[torch.dtype | torch.device, int] = {}


def _code(value: torch.dtype | torch.device, width: int) -> int:
    if find_layout() is None:
        return _public_codes.setdefault(value, len(_public_codes))
    return int.from_bytes(_payload(value, width), sys.byteorder)


def _payload(value: torch.dtype | torch.device, width: int) -> bytes:
    return ctypes.string_at(id(value) + _OBJECT_HEADER, width)


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    """What `TensorView.dtype` is for this dtype, in this process."""
    return _code(dtype, 1)


@functools.cache
def device_code(device: torch.device) -> int:
    """What `TensorView.device` is for a tensor whose `.device` is this, in this process."""
    return _code(device, 2)


def describe(tensor: torch.Tensor) -> bytes | None:
    """The public route: the fields of a `TensorView` as 64-bit integers, or None if the tensor is not plain."""
    if not is_plain_tensor(tensor):
        return None
    with torch._C.DisableTorchFunction():
        head = (tensor.data_ptr(), tensor.dim(), dtype_code(tensor.dtype), device_code(tensor.device), tensor.itemsize)
        fields = (*head, tensor.requires_grad, tensor.is_inference(), *tensor.shape, *tensor.stride())
    return struct.pack(f"{len(fields)}q", *fields)


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


def _only_offset(size: int, step: int, samples: Iterable[tuple[int, bytes]]) -> int:
    """The one offset at which the memory at each address holds the bytes paired with it."""
    memories = [(ctypes.string_at(address, size), wanted) for address, wanted in samples]
    (offset,) = (at for at in range(0, size, step) if all(memory.startswith(wanted, at) for memory, wanted in memories))
    return offset


def _search() -> FieldOffsets:
    """Raises ValueError if some field is not where torch is known to keep it."""
    base = torch.empty(1024, dtype=torch.int16, device="cpu")
    five = base.as_strided((2, 3, 4, 5, 6), (7, 8, 9, 10, 11), 77)
    leaf = torch.empty(3, 2, dtype=torch.float64, device="cpu", requires_grad=True)
    tensors = [five, leaf, torch.empty(4, dtype=torch.bfloat16, device="meta")]
    storages = [tensor.untyped_storage() for tensor in tensors]

    def in_impl(step: int, values: Iterable[bytes], size: int = _IMPL_BYTES) -> int:
        return _only_offset(size, step, zip((tensor._cdata for tensor in tensors), values, strict=False))

    # In borrowed memory the data pointer differs from the deleter's context, which lies next to it.
    borrowed = torch.frombuffer(bytearray(8), dtype=torch.uint8).untyped_storage()
    data = _only_offset(_STORAGE_BYTES, 8, [(borrowed._cdata, _words(borrowed.data_ptr()))])
    dtype = in_impl(2, (_payload(tensor.dtype, 1) for tensor in tensors))
    layout = FieldOffsets(
        impl=_only_offset(_OBJECT_HEADER + 16, 8, ((id(tensor), _words(tensor._cdata)) for tensor in tensors)),
        storage=in_impl(8, (_words(storage._cdata) for storage in storages)),
        ndim=in_impl(8, [_words(5, *five.shape, *five.stride()), _words(2, 3, 2)]),
        storage_offset=in_impl(8, (_words(int(tensor.storage_offset())) for tensor in tensors)),
        dtype=dtype,
        device=in_impl(1, (_payload(tensor.device, 2) for tensor in tensors)),
        keys=in_impl(8, (_words(_keys_of(tensor)) for tensor in tensors), dtype + 16),  # the last field
        data=data,
        copy_on_write=_copy_on_write_flag(base, data),
        inline_dims=5,
        special_keys=_SPECIAL_KEYS,
        dense_key=_DENSE_KEY,
        autograd_keys=_AUTOGRAD_KEYS,
        requires_grad=torch_function_address("_ZNK3c1010TensorImpl13requires_gradEv") or 0,
    )
    if not layout.requires_grad or not _passes_self_test(layout, base, leaf):
        raise ValueError("torch's tensors are not laid out as expected")
    return layout


def _copy_on_write_flag(base: torch.Tensor, data: int) -> int:
    """Among the flags that follow the DataPtr and the size, the one that a lazy clone sets."""
    first = data + 40
    # Many samples, since the padding beside the flags holds whatever the heap did.
    tensors = [tensor for _ in range(16) for tensor in (base.clone(), torch._lazy_clone(base.clone()))]
    samples = [(tensor.untyped_storage()._cdata + first, bytes([at % 2])) for at, tensor in enumerate(tensors)]
    return first + _only_offset(8, 1, samples)


def _passes_self_test(layout: FieldOffsets, base: torch.Tensor, leaf: torch.Tensor) -> bool:
    def is_lazy(tensor: torch.Tensor) -> bool:
        return ctypes.c_bool.from_address(tensor.untyped_storage()._cdata + layout.copy_on_write).value

    requires_grad = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(layout.requires_grad)
    six = base.view(2, 4, 2, 8, 2, 4)
    ndim, outline = struct.unpack("2Q", ctypes.string_at(six._cdata + layout.ndim, 16))
    return (
        [requires_grad(tensor._cdata) for tensor in (base, leaf)] == [False, True]
        and [is_lazy(base), is_lazy(torch._lazy_clone(base))] == [False, True]
        and ndim == 6
        and outline != six.shape[0]
        and ctypes.string_at(outline, 96) == _words(*six.shape, *six.stride())
    )


@functools.cache
def find_layout() -> FieldOffsets | None:
    """None if this build of torch has to be read through its public attributes."""
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        try:
            return _search()
        except ValueError:
            return None


def for_extension() -> tuple[type, object, bytes, bytes]:
    """What `tensor_view_init` keeps: the tensor type, the public route, the layout, and item sizes by dtype code."""
    layout = find_layout()
    itemsizes = bytearray(256)
    for dtype in {value for value in vars(torch).values() if type(value) is torch.dtype}:
        itemsizes[dtype_code(dtype)] = dtype.itemsize
    return torch._C.TensorBase, describe, _words(*layout or ()), bytes(itemsizes)
