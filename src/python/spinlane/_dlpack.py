"""Reads where an object with DLPack has its bytes.

The capsule is never consumed, so the memory stays for as long as the capsule does.
"""

import ctypes
from typing import Any, NamedTuple

from ._errors import InputError

# The host, CUDA, pinned memory and managed memory.
_DEVICES = (1, 2, 3, 13)
_READ_ONLY, _IS_COPY, _IS_PADDED = 1, 2, 4


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _api(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_capsule = _api("PyCapsule_IsValid", ctypes.c_int)
_pointer = _api("PyCapsule_GetPointer", ctypes.c_void_p)


class Exported(NamedTuple):
    capsule: object
    address: int
    shape: list[int]
    strides: list[int] | None
    item_bytes: int
    read_only: bool


def export(thing: Any) -> Exported | None:
    """None unless it has `__dlpack__`, or is a capsule that nobody has consumed."""
    capsule = _capsule(thing) if hasattr(thing, "__dlpack__") else thing
    if _is_capsule(ctypes.py_object(capsule), b"dltensor_versioned"):
        versioned = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if versioned.major != 1:
            raise InputError(f"cannot register an object of DLPack {versioned.major}")
        tensor, flags = versioned.tensor, versioned.flags
    elif _is_capsule(ctypes.py_object(capsule), b"dltensor"):
        tensor, flags = _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    else:
        return None
    if tensor.device_type not in _DEVICES:
        raise InputError(f"cannot register memory of the DLPack device type {tensor.device_type}")
    if flags & _IS_COPY:
        raise InputError("cannot register an object whose DLPack is a copy of its memory")
    bits = tensor.bits * tensor.lanes
    if bits % 8 and not flags & _IS_PADDED:
        raise InputError(f"cannot register elements of {bits} bits; view them as bytes")
    item_bytes = -(-bits // 8)
    shape = tensor.shape[: tensor.ndim] if tensor.shape else []
    strides = [n * item_bytes for n in tensor.strides[: tensor.ndim]] if tensor.strides else None
    address = tensor.data + tensor.byte_offset
    return Exported(capsule, address, shape, strides, item_bytes, bool(flags & _READ_ONLY))


def _capsule(thing: Any) -> object:
    try:
        try:
            return thing.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:
            # Before DLPack 1.0 there were no such keywords.
            return thing.__dlpack__()
    except BufferError as error:
        raise InputError(f"cannot register a {type(thing).__name__}: {error}") from error
