"""A state dict as regions, one for each device, and how long they stay registered."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._errors import InputError
from .._foreign import Address
from .._native import Engine, Region
from .tensors import Held, Sizes

_BUFFER_ID = 7


class Part(NamedTuple):
    """A box of a named tensor, and where in a region its elements are. Strides are in bytes."""

    name: str
    dtype: str
    item_bytes: int
    shape: Sizes
    """Of the whole tensor."""
    start: Sizes
    size: Sizes
    strides: Sizes
    region: int
    offset: int

    @property
    def span(self) -> int:
        """The bytes from its lowest element to its highest."""
        if 0 in self.size:
            return 0
        steps = zip(self.size, self.strides, strict=True)
        return self.item_bytes + sum((size - 1) * stride for size, stride in steps)

    @property
    def elements(self) -> object:
        """Equal for parts that are the same memory, such as a tensor and its transpose."""
        steps = sorted(step for step in zip(self.strides, self.size, strict=True) if step[1] > 1)
        return (self.region, self.offset, self.dtype, *steps) if self.span else self


def part_of(held: Held) -> Part:
    """With no region yet, and its address as the offset."""
    name, tensor, shape, start = held
    dtype, item_bytes = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
    size, strides = tuple(tensor.shape), tuple([n * item_bytes for n in tensor.stride()])
    return Part(name, dtype, item_bytes, tuple(shape), start, size, strides, 0, tensor.data_ptr())


class Memory:
    """`parts` has one for each held tensor. Those that share bytes share offsets too."""

    def __init__(self, engine: Engine, held: Sequence[Held], *, read_only: bool) -> None:
        self.parts = [part_of(each) for each in held]
        self.regions: list[Region] = []
        by_device: dict[torch.device, list[int]] = {}
        for number, (each, part) in enumerate(zip(held, self.parts, strict=True)):
            if 0 not in part.size:
                by_device.setdefault(each.tensor.device, []).append(number)
        with contextlib.ExitStack() as undo:
            for numbers in by_device.values():
                items = list(self._lay_out(held, numbers))
                self.regions.append(undo.enter_context(engine.register(items, read_only=read_only)))
            self._undo = undo.pop_all()

    def _lay_out(self, held: Sequence[Held], numbers: list[int]) -> Iterator[Address]:
        nbytes = end = 0
        for number in sorted(numbers, key=lambda number: self.parts[number].offset):
            part, storage = self.parts[number], held[number].tensor.untyped_storage()
            address, span = part.offset, part.span
            if not address or not 0 <= address - storage.data_ptr() <= storage.nbytes() - span:
                raise InputError(f"{part.name} has no memory now: its storage has been freed")
            first = max(address, end)
            end = max(address + span, end)
            offset = nbytes - (first - address)
            self.parts[number] = part._replace(region=len(self.regions), offset=offset)
            nbytes += end - first
            yield Address(first, end - first, storage)

    def close(self) -> None:
        """Returns once nothing touches the memory, also after Ctrl-C."""
        self._undo.close()


class Registrar:
    """Keeps a registration between calls only once two in a row have had the same storages.

    Registering costs more than copying on a GPU. But it holds the memory, and a state dict that was
    gathered or cast for one call must be free after it.
    """

    def __init__(self, engine: Engine, *, read_only: bool) -> None:
        self._engine, self._read_only = engine, read_only
        self._memory: Memory | None = None
        self._key: list[object] = []
        self._storages: list[StorageWeakRef] = []

    @contextlib.contextmanager
    def using(self, held: Sequence[Held]) -> Iterator[Memory]:
        """If the block raises, nothing touches the memory afterwards."""
        key = [_key(*each) for each in held]
        keeps = self._memory is not None and key == self._key
        if not keeps:
            before = self._storages if key == self._key else []
            self.release()
            self._storages = [StorageWeakRef(each.tensor.untyped_storage()) for each in held]
            keeps, self._key = before == self._storages, key
        try:
            self._memory = self._memory or Memory(self._engine, held, read_only=self._read_only)
            yield self._memory
        except BaseException:
            keeps = False
            raise
        finally:
            if not keeps:
                self._close()

    def release(self) -> None:
        self._storages = []
        self._close()

    def _close(self) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.close()


def _key(name: str, tensor: torch.Tensor, shape: Sizes, start: Sizes) -> object:
    address = tensor.data_ptr()
    mapping = _mapping(address) if address and tensor.is_cuda else None
    return name, shape, start, address, mapping, tensor.dtype, tensor.shape, tensor.stride()


def _mapping(address: int) -> object:
    """Changes when a server that slept maps new GPU memory there, which no NIC would notice."""
    number = ctypes.c_uint64()
    failed = _pointer_attribute()(ctypes.byref(number), _BUFFER_ID, ctypes.c_uint64(address))
    return object() if failed else number.value


@functools.cache
def _pointer_attribute() -> Callable[..., int]:
    return ctypes.PyDLL("libcuda.so.1").cuPointerGetAttribute
