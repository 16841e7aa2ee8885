"""What a state dict holds: for each name, boxes of a tensor whose bytes are its elements."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from .._errors import InputError

Sizes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the part that starts at `offset` of a whole tensor of this `shape`."""

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, torch.Tensor):
            raise TypeError(f"a Shard takes a tensor, and got a {type(self.tensor).__name__}")
        for name in ("shape", "offset"):
            object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))

    @classmethod
    def even(cls, tensor: torch.Tensor, dim: int, rank: int, ranks: int) -> Self:
        """This rank's, of equal parts along `dim`: 0 for a matrix's rows, and 1 for its columns."""
        if not (-tensor.ndim <= dim < tensor.ndim and 0 <= rank < ranks):
            raise InputError(
                f"there is no part {rank} of {ranks} along dimension {dim} of {tensor.ndim}"
            )
        shape, offset = list(tensor.shape), [0] * tensor.ndim
        shape[dim], offset[dim] = shape[dim] * ranks, shape[dim] * rank
        return cls(tensor, shape, offset)


State = Mapping[str, Any]
"""Each value is a tensor, a DTensor, a Shard, or a list of Shards, which may be empty."""


class Held(NamedTuple):
    """A plain tensor, and its place in the whole one of its name."""

    name: str
    tensor: torch.Tensor
    shape: Sizes
    start: Sizes


def held_in(state: State, *, is_source: bool) -> list[Held]:
    """Raises for a value whose memory does not hold just what the value stands for."""
    if not isinstance(state, Mapping):
        raise TypeError(f"give a state dict, as from model.state_dict(), not {_kind(state)}")
    found = []
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of a state dict are strings, and one is {name!r}")
        if _is_plain(value):
            tensor = _checked(name, value, is_source)
            found.append(Held(name, tensor, tensor.shape, (0,) * tensor.ndim))
            continue
        for shard in _shards(name, value):
            tensor = _checked(name, shard.tensor, is_source)
            shape, start = tuple(shard.shape), tuple(shard.offset)
            if not len(shape) == len(start) == tensor.ndim or any(
                not 0 <= at <= whole - size
                for whole, at, size in zip(shape, start, tensor.shape, strict=True)
            ):
                raise InputError(
                    f"{name}: a shard of {list(tensor.shape)} at {list(start)} does not lie "
                    f"within {list(shape)}"
                )
            found.append(Held(name, tensor, shape, start))
    return found


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


def _is_plain(value: object) -> bool:
    """A subclass that dispatches for itself keeps its elements elsewhere, or has none."""
    return getattr(type(value), "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__


def _checked(name: str, tensor: torch.Tensor, is_source: bool) -> torch.Tensor:
    if not _is_plain(tensor):
        cause = f"is {_kind(tensor)}, whose bytes are not its elements; give its plain tensors"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        cause = "is sparse or nested; give its indices and values, or make it dense"
    elif not (tensor.is_cuda or tensor.is_cpu):
        cause = f"is on the device {tensor.device}, and must be on the host or a CUDA GPU"
    elif tensor.is_quantized:
        cause = "is quantized, and its scales are not in its bytes; give int_repr() and the scales"
    elif not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    elif is_source:
        return tensor.resolve_conj().resolve_neg()
    else:
        cause = "is a lazily conjugated or negated view; give the tensor that it views"
    raise InputError(f"{name} {cause}")


def _shards(name: str, value: Any) -> Sequence[Shard]:
    if isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return list(_of_dtensor(name, value))
    if isinstance(value, torch.Tensor):
        _checked(name, value, is_source=False)
    shards = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(shard, Shard) for shard in shards):
        return shards
    raise TypeError(f"{name} is {_kind(value)}, and must be a tensor, a Shard or a list of Shards")


def _of_dtensor(name: str, whole: Any) -> Iterator[Shard]:
    mesh, local = whole.device_mesh, whole._local_tensor
    if (coordinate := mesh.get_coordinate()) is None:
        return
    if any(placement.is_partial() for placement in whole.placements):
        raise InputError(f"{name} is a partial DTensor, which no rank holds; redistribute it")
    size, boxes = _boxes(whole.shape, whole.placements, tuple(mesh.shape), tuple(coordinate))
    if size != local.shape:
        raise InputError(
            f"{name} is a DTensor whose placements give this rank {list(size)}, and it holds "
            f"{list(local.shape)}; give Shards"
        )
    for slices, start in boxes:
        yield Shard(local if len(boxes) == 1 else local[slices], whole.shape, start)


@functools.lru_cache(4096)
def _boxes(
    shape: Sizes, placements: tuple[Any, ...], mesh: Sizes, coordinate: Sizes
) -> tuple[Sizes, list[tuple[tuple[slice, ...], Sizes]]]:
    """The local shape, and each box's slices of the local tensor and start in the whole one.

    PyTorch splits the indices as it splits the elements. A strided shard leaves several boxes.
    """
    size: list[int] = []
    boxes: list[tuple[tuple[slice, ...], Sizes]] = [((), ())]
    for dim, length in enumerate(shape):
        indices = torch.arange(length, device="cpu").view(*[1] * dim, length)
        indices = indices.view(*indices.shape, *[1] * (len(shape) - dim - 1))
        for placement, ranks, rank in zip(placements, mesh, coordinate, strict=True):
            if not placement.is_replicate() and placement.dim % len(shape) == dim:
                indices = placement._split_tensor(indices, ranks, with_padding=False)[0][rank]
        indices = indices.flatten()
        edges = [0, *((indices.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(indices)]
        runs = [
            (slice(first, stop), int(indices[first]) if first < stop else 0)
            for first, stop in itertools.pairwise(edges)
        ]
        boxes = [((*cuts, cut), (*start, at)) for cuts, start in boxes for cut, at in runs]
        size.append(len(indices))
    return tuple(size), boxes
