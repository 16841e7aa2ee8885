"""Checks a server's tensors against the trainer's, and finds which bytes go where. No I/O."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError
from .memory import Part
from .tensors import Sizes

Rows = NDArray[np.int64]
"""As for Plan.ranges: source offset, destination offset and length."""

Box = tuple[tuple[int, int], ...]

SHORTEST_RUN = 256
"""Shorter runs cost more as pieces of a plan than as a copy from scratch memory."""
_FEW_RUNS = 16
_FAULTS_NAMED = 8


class MismatchError(InputError):
    """The server's tensors do not fit the trainer's. No byte has moved."""


class Step(NamedTuple):
    """One dimension of a copy: how many runs, and the bytes between them at each end."""

    size: int
    source: int
    destination: int


class Move(NamedTuple):
    """A strided copy. It has one form for the same bytes, however the tensors view them."""

    sender: int
    source_region: int
    source: int
    region: int
    destination: int
    run: int
    steps: tuple[Step, ...]

    @property
    def is_direct(self) -> bool:
        return self.run >= SHORTEST_RUN or math.prod(s.size for s in self.steps) <= _FEW_RUNS

    def rows(self) -> Rows:
        rows = np.array([[self.source, self.destination, self.run]], np.int64)
        for size, *strides in self.steps:
            rows = (np.arange(size)[:, None, None] * np.array([*strides, 0]) + rows).reshape(-1, 3)
        return rows


def joined(run: int, steps: Iterable[Step]) -> tuple[int, tuple[Step, ...]]:
    """The longest run and the fewest steps for the same bytes, innermost first."""
    left: list[Step] = []
    for step in sorted((s for s in steps if s.size > 1), key=lambda s: s.destination):
        if not left and step.source == step.destination == run:
            run *= step.size
        elif left and step[1:] == tuple(left[-1].size * stride for stride in left[-1][1:]):
            left[-1] = left[-1]._replace(size=left[-1].size * step.size)
        else:
            left.append(step)
    return run, tuple(left)


class Offered:
    """What the trainer's ranks hold. Of copies, those of the rank `first` are preferred."""

    def __init__(self, catalogs: Sequence[Sequence[Part]], first: int) -> None:
        self.by_name: dict[str, list[tuple[int, Part]]] = {}
        for turn in range(len(catalogs)):
            sender = (first + turn) % len(catalogs)
            for part in catalogs[sender]:
                self.by_name.setdefault(part.name, []).append((sender, part))

    def others(self, names: Collection[str], *, with_tied: bool) -> list[str]:
        """The names that are not among these, and unless asked for, not tied to one of them."""

        def memory(name: str) -> frozenset[object]:
            return frozenset((sender, part.elements) for sender, part in self.by_name[name])

        others = [name for name in self.by_name if name not in names]
        if with_tied or not others:
            return others
        taken = {memory(name) for name in names if name in self.by_name}
        return [name for name in others if memory(name) not in taken]

    def moves(self, parts: Sequence[Part], unwanted: Iterable[str] = ()) -> dict[Move, int]:
        """What fills these parts, with the number of the part that each move is for."""
        faults = [f"{name} is not at this server" for name in unwanted]
        filled = {part.elements for part in parts if part.name in self.by_name}
        moves: list[list[Move]] = [[] for _ in parts]
        for part, found in zip(parts, moves, strict=True):
            try:
                if part.name in self.by_name:
                    found.extend(self._fill(part))
                elif part.elements not in filled:
                    raise MismatchError(f"{part.name} is not at the trainer")
            except MismatchError as fault:
                faults.append(str(fault))
        if faults := faults or list(_clashes(parts, moves)):
            more = [f"and {len(faults) - _FAULTS_NAMED} more"] * (len(faults) > _FAULTS_NAMED)
            raise MismatchError("; ".join(faults[:_FAULTS_NAMED] + more))
        return {move: number for number, found in enumerate(moves) for move in found}

    def _fill(self, part: Part) -> Iterator[Move]:
        if _overlaps_itself(part):
            raise MismatchError(f"elements of {part.name} share memory at this server")
        missing = [_box(part)] if part.span else []
        for sender, source in self.by_name[part.name]:
            if (source.dtype, source.shape) != (part.dtype, part.shape):
                there, here = (f"{each.dtype} {list(each.shape)}" for each in (source, part))
                raise MismatchError(f"{part.name} is {there} at the trainer and {here} here")
            before, missing = missing, []
            for box in before:
                edges = zip(box, _box(source), strict=True)
                common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in edges)
                if all(first < stop for first, stop in common):
                    yield _move(sender, source, part, common)
                    missing.extend(_around(box, common))
                else:
                    missing.append(box)
        if missing:
            slices = ", ".join(f"{first}:{stop}" for first, stop in missing[0])
            raise MismatchError(f"no rank of the trainer holds {part.name}[{slices}]")


def _box(part: Part) -> Box:
    return tuple((at, at + size) for at, size in zip(part.start, part.size, strict=True))


def _around(box: Box, hole: Box) -> Iterator[Box]:
    """Boxes that together are the first without the second, which lies within it."""
    for dim, (outer, inner) in enumerate(zip(box, hole, strict=True)):
        for first, stop in ((outer[0], inner[0]), (inner[1], outer[1])):
            if first < stop:
                yield (*hole[:dim], (first, stop), *box[dim + 1 :])


def _move(sender: int, source: Part, part: Part, box: Box) -> Move:
    def offset(of: Part) -> int:
        dims = zip(box, of.start, of.strides, strict=True)
        return of.offset + sum((first - at) * stride for (first, _), at, stride in dims)

    sizes: Sizes = tuple(stop - first for first, stop in box)
    run, steps = joined(part.item_bytes, map(Step, sizes, source.strides, part.strides))
    return Move(sender, source.region, offset(source), part.region, offset(part), run, steps)


def _overlaps_itself(part: Part) -> bool:
    """As an expanded tensor does. Strides that interleave, which no view makes, count as well."""
    reach = part.item_bytes
    for stride, size in sorted(zip(part.strides, part.size, strict=True)):
        if size > 1 and stride < reach:
            return part.span > 0
        reach += (size - 1) * stride
    return False


def _clashes(parts: Sequence[Part], moves: Sequence[Sequence[Move]]) -> Iterator[str]:
    """Names that share bytes here, which would get them from different memory of the trainer."""
    numbers = [number for number, found in enumerate(moves) if found]
    groups: list[list[int]] = []
    end = (-1, 0)
    for number in sorted(numbers, key=lambda n: (parts[n].region, parts[n].offset)):
        part = parts[number]
        if (part.region, part.offset) >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, (part.region, part.offset + part.span))
    for group in groups:
        named = {move: parts[number].name for number in group for move in moves[number]}
        if len(named) > len(moves[group[0]]) and (names := _clash(named)):
            yield (
                "{} and {} share memory at this server, but not in the same way at the trainer; "
                "send only one of them".format(*sorted(names))
            )


def _clash(group: dict[Move, str]) -> tuple[str, str] | None:
    tables, names = [], list(group.values())
    for number, move in enumerate(group):
        if not move.is_direct:
            # Its runs at this end are far fewer than its pieces, and agree with no other move's.
            run, steps = joined(move.run, (s._replace(source=s.destination) for s in move.steps))
            move = move._replace(sender=-1 - number, run=run, steps=steps)
        source, first, length = move.rows().T
        columns = first, first + length, number, move.sender, move.source_region, source - first
        tables.append(np.stack(np.broadcast_arrays(*columns), 1))
    table = np.concatenate(tables)
    table = table[table[:, 0].argsort()]
    # Runs that overlap in a chain must all have one origin, so neighbours are enough to compare.
    overlaps = table[1:, 0] < np.maximum.accumulate(table[:-1, 1])
    bad = np.flatnonzero(overlaps & (table[1:, 3:] != table[:-1, 3:]).any(1))
    return (names[table[bad[0], 2]], names[table[bad[0] + 1, 2]]) if len(bad) else None
