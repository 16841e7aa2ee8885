"""What the native module needs to know about other libraries' objects. It imports none of them."""

import dataclasses
import math
import operator
import re
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from . import _dlpack, _storage
from ._errors import InputError, LimitError
from ._native import buffer_address

MAX_SEGMENTS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Address:
    """`nbytes` of host or GPU memory at a raw address, for Engine.register.

    `owner` is kept alive while the memory is in use. With none, the caller keeps the memory valid
    until the region's close has returned.
    """

    address: int
    nbytes: int
    owner: object = None

    def __post_init__(self) -> None:
        for name in ("address", "nbytes"):
            value = operator.index(getattr(self, name))
            if not 0 <= value < 1 << 64:
                raise InputError(f"{name} is {value}, and must be from 0 to 2**64 - 1")
            object.__setattr__(self, name, value)


class Memory:
    """Where the bytes of some objects are, and what keeps them there."""

    def __init__(self, things: Any) -> None:
        self.spans: list[tuple[int, int]] = []
        self.holders: list[object] = []
        self.read_only = self.is_pinned = self.is_cupy = False
        things = things if isinstance(things, list | tuple) else [things]
        if not things:
            raise InputError("cannot register an empty list")
        if len(things) > MAX_SEGMENTS:
            raise LimitError(f"cannot register {len(things)} items: at most {MAX_SEGMENTS}")
        for thing in things:
            self.add(thing)

    def add(self, thing: Any) -> None:
        if is_instance(thing, "torch", "Tensor"):
            self.add_tensor(thing)
        elif is_instance(thing, "torch", "UntypedStorage"):
            self.hold_storage(thing)
            self.spans.append((thing.data_ptr(), thing.nbytes()))
        elif is_instance(thing, "torch", "TypedStorage"):
            self.add(thing.untyped())
        elif isinstance(thing, Address):
            self.hold(thing.owner)
            self.spans.append((thing.address, thing.nbytes))
        elif interface := getattr(thing, "__cuda_array_interface__", None):
            self.add_array(thing, interface)
        elif (view := view_of(thing)) is not None:
            self.add_buffer(view)
        # NumPy exports no buffer for types such as bfloat16.
        elif interface := getattr(thing, "__array_interface__", None):
            self.add_array(thing, interface)
        elif exported := _dlpack.export(thing):
            self.hold(thing)
            self.holders.append(exported.capsule)
            self.add_span(exported.address, exported.shape, exported.strides, exported.item_bytes)
            self.read_only |= exported.read_only
        else:
            raise TypeError(
                f"cannot register a {type(thing).__name__}: it is no tensor, storage, array or "
                "buffer, and has no DLPack; for raw memory give spinlane.Address(address, nbytes)"
            )

    def hold(self, owner: Any) -> None:
        """Keeps it alive, and in place if it is of a kind that can move."""
        self.holders.append(owner)
        self.is_cupy |= is_instance(owner, "cupy", "ndarray")
        if is_instance(owner, "torch", "Tensor"):
            self.hold_storage(owner.untyped_storage())
        elif is_instance(owner, "torch", "UntypedStorage"):
            self.hold_storage(owner)
        while is_instance(owner, "numpy", "ndarray"):
            # NumPy refuses to resize an array that has a weak reference, whatever `refcheck` says.
            self.holders.append(weakref.ref(owner))
            owner = owner.base

    def hold_storage(self, storage: Any) -> None:
        if storage.device.type not in ("cpu", "cuda"):
            raise InputError(f"cannot register a tensor on the device {storage.device}")
        self.holders.append(_storage.fix(storage))
        torch = sys.modules["torch"]
        if not (self.is_pinned or storage.is_cuda) and torch.cuda.is_initialized():
            # A storage's own `is_pinned` warns of a deprecation inside it.
            self.is_pinned = (
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).is_pinned()
            )

    def add_tensor(self, tensor: Any) -> None:
        if str(tensor.layout) != "torch.strided" or tensor.is_nested:
            raise InputError("cannot register a sparse or nested tensor; register its values")
        if tensor.is_conj() or tensor.is_neg():
            raise InputError("cannot register a lazily conjugated or negated tensor; resolve it")
        storage, item_bytes = tensor.untyped_storage(), tensor.element_size()
        self.hold_storage(storage)
        strides = None if tensor.is_contiguous() else [n * item_bytes for n in tensor.stride()]
        self.add_span(tensor.data_ptr(), tensor.shape, strides, item_bytes)
        address, nbytes = self.spans[-1]
        if nbytes and not 0 <= address - storage.data_ptr() <= storage.nbytes() - nbytes:
            raise InputError("cannot register a tensor whose storage does not hold its elements")

    def add_buffer(self, view: memoryview) -> None:
        refuse_objects("O" in re.sub(":[^:]*:", "", view.format))
        if view.suboffsets:
            raise InputError("cannot register an array of pointers; register what they point to")
        # An object cannot move or free its bytes while a view of them exists.
        self.holders.append(view)
        self.hold(view.obj)
        address = buffer_address(view if view.ndim else view.cast("B"))
        self.add_span(address, view.shape or (), view.strides, view.itemsize)
        self.read_only |= view.readonly

    def add_array(self, array: Any, interface: dict[str, Any]) -> None:
        refuse_objects(getattr(getattr(array, "dtype", None), "hasobject", False))
        if not isinstance(interface.get("data"), tuple):
            raise InputError("cannot register an array that does not give its address")
        address, read_only = interface["data"]
        item_bytes = getattr(array, "itemsize", None) or int(interface["typestr"][2:])
        self.hold(array)
        self.add_span(address, interface["shape"], interface.get("strides"), item_bytes)
        self.read_only |= bool(read_only)

    def add_span(
        self, address: int, shape: Sequence[int], strides: Sequence[int] | None, item_bytes: int
    ) -> None:
        """Adds the bytes from an array's lowest element to its highest. Strides are in bytes."""
        if not strides or 0 in shape:
            self.spans.append((address, math.prod(shape) * item_bytes))
            return
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        lowest = address + sum(reach for reach in reaches if reach < 0)
        self.spans.append((lowest, sum(map(abs, reaches)) + item_bytes))


def is_instance(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def view_of(thing: Any) -> memoryview | None:
    try:
        return memoryview(thing)
    except (TypeError, ValueError, BufferError):
        return None


def refuse_objects(has_objects: bool) -> None:
    if has_objects:
        raise InputError("cannot register an array of Python objects")


def integer_buffer(thing: Any, limit: int) -> object:
    """A buffer with the integers of something that is not a buffer itself."""
    if not is_instance(thing, "torch", "Tensor"):
        raise TypeError(f"a {type(thing).__name__} is no list, array or tensor of integers")
    if thing.is_floating_point():
        raise TypeError(f"a tensor of {thing.dtype} holds no integers")
    if thing.numel() > limit:
        raise InputError(f"a tensor of shape {list(thing.shape)} has too many numbers for this")
    return thing.numpy(force=True)


def element(dtype: Any) -> str:
    """The engine's name of an element type: "bf16" for torch.bfloat16."""
    name = str(getattr(dtype, "__name__", dtype))[:100].removeprefix("torch.")
    return re.sub(r"^(b?f|i|u)(?:loat|nt|int)(?=\d+$)", r"\1", name)


def stream(thing: Any) -> tuple[int, int]:
    """The GPU and the handle of a CUDA stream."""
    if hasattr(thing, "cuda_stream"):
        return thing.device.index, thing.cuda_stream
    if hasattr(thing, "ptr") and hasattr(thing, "device_id"):
        # CuPy's default stream belongs to whichever GPU is current.
        gpu = thing.device_id if thing.device_id >= 0 else sys.modules["cupy"].cuda.Device().id
        return gpu, thing.ptr
    raise TypeError(f"a {type(thing).__name__} is no PyTorch or CuPy stream")


def current_stream(gpu: int | None, is_cupy: bool) -> tuple[int, int]:
    """As `stream`, for this thread's current one on a GPU, or on the current GPU."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and not is_cupy and torch.cuda.is_initialized():
        return stream(torch.cuda.current_stream(gpu))
    gpu = gpu or 0
    return gpu, cupy.cuda.get_current_stream(gpu).ptr if cupy else 0
