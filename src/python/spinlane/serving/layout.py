"""Where a rank keeps its cache, and which of its bytes go where in another rank's. No I/O."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError

Integers = NDArray[np.int64]
Tables = Sequence[Sequence[int] | Integers]

SKIP = -1
"""In a table, a position that has no block, or that decode has already."""


class MismatchError(InputError):
    """Two caches do not fit each other. The text names the difference."""


@dataclass(frozen=True)
class Part:
    """One strided array of each block, such as a layer's keys and values.

    `shape` and `strides` describe it within a block, in bytes. The first dimension is the one that
    tensor parallelism splits, called heads here, and is 1 for what every rank holds whole.
    """

    name: str
    """The same on every rank of both servers that holds some of it."""
    group: int
    """Which of a request's tables numbers its blocks."""
    address: int
    blocks: int
    block_stride: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: str = ""
    """Whatever else must be the same at both ends, for people to read."""
    allocation: int | None = None
    """Parts of one allocation that touch are registered as one segment."""

    @property
    def end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.address + (self.blocks - 1) * self.block_stride + last + 1


@dataclass(frozen=True)
class Layout:
    """One rank's cache. Each of `facts` that both servers state must be the same."""

    facts: Mapping[str, str]
    parts: Sequence[Part]
    tp_rank: int = 0
    tp_size: int = 1
    pp_size: int = 1

    def end_to_end(self) -> tuple[list[tuple[int, int]], Layout]:
        """The (address, length) of each segment, and the layout with offsets into all of them."""
        starts: list[int] = []
        ends: list[int] = []
        allocation = None
        for part in sorted(self.parts, key=lambda part: part.address):
            together = allocation is not None and allocation == part.allocation
            if ends and part.address < ends[-1] + together:
                ends[-1] = max(ends[-1], part.end)
            else:
                starts.append(part.address)
                ends.append(part.end)
            allocation = part.allocation
        lengths = [end - start for start, end in zip(starts, ends, strict=True)]
        offsets = np.cumsum([0, *lengths]).tolist()

        def moved(part: Part) -> Part:
            at = bisect.bisect(starts, part.address) - 1
            return replace(part, address=offsets[at] + part.address - starts[at], allocation=None)

        segments = list(zip(starts, lengths, strict=True))
        return segments, replace(self, parts=[moved(part) for part in self.parts])

    def partners(self, their_tp_size: int) -> range:
        """The other server's ranks that this one deals with, in each pipeline stage.

        Each rank stands for an equal slice of the heads. Partners are those whose slices overlap.
        """
        first = self.tp_rank * their_tp_size // self.tp_size
        return range(first, -(-(self.tp_rank + 1) * their_tp_size // self.tp_size))

    def nbytes(self, tables: Sequence[Integers]) -> int:
        """How much this rank holds in these blocks."""
        counts = [int((table != SKIP).sum()) for table in tables]
        return sum(counts[part.group] * math.prod(part.shape) for part in self.parts)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        parts = [
            Part(**{**part, "shape": tuple(part["shape"]), "strides": tuple(part["strides"])})
            for part in fields["parts"]
        ]
        return cls(**{**fields, "parts": parts})


@dataclass(frozen=True)
class Share:
    """What one prefill rank writes of a part to one decode rank, for each block."""

    source: Part
    destination: Part
    heads: int
    runs: Integers
    """Rows of source offset, destination offset and length, for block 0 at both ends."""

    def rows(self, source: Integers, destination: Integers) -> Integers:
        """The rows of a plan that copies these blocks."""
        starts = np.zeros((len(source), 1, 3), np.int64)
        starts[:, 0, 0] = source * self.source.block_stride
        starts[:, 0, 1] = destination * self.destination.block_stride
        return (starts + self.runs).reshape(-1, 3)


def differences(prefill: Mapping[str, object], decode: Mapping[str, object]) -> str:
    """Names the first few facts that both servers state, and that differ. Empty if none does."""
    keys = [key for key, value in prefill.items() if decode.get(key, value) != value]
    return "; ".join(_difference(key, prefill[key], decode[key]) for key in keys[:8])


def shares(prefill: Layout, decode: Layout) -> dict[str, Share]:
    """By name, what this prefill rank writes to that decode rank. Raises MismatchError."""
    if found_to_differ := differences(prefill.facts, decode.facts):
        raise MismatchError(found_to_differ)
    wanted = {part.name: part for part in decode.parts}
    found = {}
    for source in prefill.parts:
        if (destination := wanted.get(source.name)) is None:
            continue
        if source.kind != destination.kind:
            raise MismatchError(_difference(source.name, source.kind, destination.kind))
        here, there, heads = _heads(prefill, source, decode, destination)
        if heads > 0:
            runs = _runs(source, here, destination, there, heads)
            found[source.name] = Share(source, destination, heads, runs)
    return found


def check_covered(partners: Iterable[Layout], decode: Layout) -> None:
    """Raises MismatchError unless these prefill ranks write each head of this decode rank once."""
    missing = {part.name: part.shape[0] for part in decode.parts}
    for prefill in partners:
        for name, share in shares(prefill, decode).items():
            missing[name] -= share.heads
    for name, heads in missing.items():
        if heads:
            holds = "lacks" if heads > 0 else "has several of"
            raise MismatchError(f"decode needs {name}, which prefill {holds}")


def _difference(what: str, at_prefill: object, at_decode: object) -> str:
    return f"{what} is {at_prefill} at prefill and {at_decode} at decode"


def _heads(prefill: Layout, source: Part, decode: Layout, into: Part) -> tuple[int, int, int]:
    """The first head to copy at each end, and how many. Of ranks with a copy each, one writes.

    Ranks either split the heads evenly, or outnumber the slices and hold a copy of one each.
    """
    unit = math.gcd(source.shape[0], into.shape[0])
    ours, theirs = source.shape[0] // unit, into.shape[0] // unit
    all_ours, all_theirs = ours * prefill.tp_size, theirs * decode.tp_size
    here, there = ours * prefill.tp_rank, theirs * decode.tp_rank
    if source.shape[1:] != into.shape[1:]:
        fits = False
    elif ours == theirs:
        return 0, 0, unit * (prefill.tp_rank == decode.partners(prefill.tp_size)[0])
    elif fits := theirs == 1 and all_theirs % all_ours == 0:
        there //= all_theirs // all_ours
    elif fits := ours == 1 and all_ours % all_theirs == 0:
        here, copy = divmod(here, all_ours // all_theirs)
        ours = int(copy == 0)
    else:
        fits = all_ours == all_theirs
    if not fits:
        shapes = (f"{p.shape} on {r.tp_size} ranks" for p, r in ((source, prefill), (into, decode)))
        raise MismatchError(_difference(f"the shape of {source.name}", *shapes))
    first, stop = max(here, there), min(here + ours, there + theirs)
    return (first - here) * unit, (first - there) * unit, (stop - first) * unit


def _runs(source: Part, here: int, into: Part, there: int, heads: int) -> Integers:
    """The longest pieces that are contiguous at both ends."""
    start = (source.address + here * source.strides[0], into.address + there * into.strides[0], 0)
    runs, length = np.array([start], np.int64), 1
    sizes = (heads, *source.shape[1:])
    for ours, theirs, size in sorted(zip(source.strides, into.strides, sizes, strict=True)):
        if ours == theirs == length:
            length *= size
        else:
            steps = np.arange(size)[:, None, None] * np.array([ours, theirs, 0])
            runs = (steps + runs).reshape(-1, 3)
    runs[:, 2] = length
    return runs
