"""The reads that carry out some moves.

A move with long runs goes straight into place. Any other, such as one that transposes, is read into
scratch memory as it lies at the trainer, and PyTorch copies it from there.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from .._native import Engine, Plan, Region, Remote, Token
from .matching import SHORTEST_RUN, Move, Step
from .memory import Memory
from .tensors import Held

Remotes = Callable[[int, int], Remote]
"""From a sender's number, and that of its region."""

# On verbs one short piece can have its whole plan packed, so short ones get their own.
_SHORT_PIECE_BYTES = 1024
_PLAN_ROWS = 1 << 24
_IN_FLIGHT = 256
_SCRATCH_BYTES = 256 << 20
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Plans:
    """Moves as few plans: by sender, its region and ours."""

    def __init__(self, moves: Iterable[Move]) -> None:
        groups: dict[tuple[int, int, int, bool], list[Move]] = {}
        for move in sorted(moves):
            key = move.sender, move.source_region, move.region, move.run < _SHORT_PIECE_BYTES
            groups.setdefault(key, []).append(move)
        self._plans = []
        for key, group in groups.items():
            rows = np.concatenate([move.rows() for move in group])
            for at in range(0, len(rows), _PLAN_ROWS):
                self._plans.append((key[:3], Plan.ranges(rows[at : at + _PLAN_ROWS])))

    def read(self, remotes: Remotes, regions: Sequence[Region]) -> None:
        tokens: deque[Token] = deque()
        for (sender, source, region), plan in self._plans:
            if len(tokens) == _IN_FLIGHT:
                tokens.popleft().wait()
            tokens.append(remotes(sender, source).read(regions[region], plan))
        for token in tokens:
            token.wait()


class _Batch:
    """Moves into one device that fit in scratch memory together."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.fetches: list[Move] = []
        self.copies: list[tuple[int, Move]] = []

    def add(self, number: int, move: Move) -> None:
        run = nbytes = move.run
        fetched, copied = list[Step](), list[Step]()
        for step in sorted(move.steps, key=lambda step: step.source):
            # Short gaps are read along with the elements.
            if not fetched and step.source <= max(run, SHORTEST_RUN):
                nbytes = run = run + (step.size - 1) * step.source
                copied.append(step)
            else:
                fetched.append(Step(step.size, step.source, nbytes))
                copied.append(step._replace(source=nbytes))
                nbytes *= step.size
        at = self.nbytes
        self.fetches.append(move._replace(region=0, destination=at, run=run, steps=tuple(fetched)))
        self.copies.append((number, move._replace(source=at, steps=tuple(copied))))
        self.nbytes += nbytes + -nbytes % SHORTEST_RUN


class Reads:
    """It holds no memory, and serves any state dict with the same parts."""

    def __init__(self, moves: Mapping[Move, int]) -> None:
        self._direct = _Plans(move for move in moves if move.is_direct)
        batches: dict[int, list[_Batch]] = {}
        for move, number in moves.items():
            if not move.is_direct:
                line = batches.setdefault(move.region, [_Batch()])
                if line[-1].nbytes >= _SCRATCH_BYTES:
                    line.append(_Batch())
                line[-1].add(number, move)
        self._staged = [[(b, _Plans(b.fetches)) for b in line] for line in batches.values()]

    def run(self, engine: Engine, remotes: Remotes, held: Sequence[Held], memory: Memory) -> None:
        """If it raises, reads may go on until the memory is closed."""
        self._direct.read(remotes, memory.regions)
        for line in self._staged:
            device = held[line[0][0].copies[0][0]].tensor.device
            nbytes = max(batch.nbytes for batch, _ in line)
            scratch = torch.empty(nbytes, dtype=torch.uint8, device=device)
            with contextlib.ExitStack() as ending:
                region = ending.enter_context(engine.register(scratch))
                if scratch.is_cuda:
                    ending.callback(torch.cuda.current_stream(device).synchronize)
                for batch, plans in line:
                    plans.read(remotes, [region])
                    for number, move in batch.copies:
                        within = move.destination - memory.parts[number].offset
                        _copy(scratch, move, held[number].tensor, within)


def _copy(scratch: torch.Tensor, move: Move, into: torch.Tensor, within: int) -> None:
    """As integers, which keeps every bit of every type, and is no business of autograd."""
    offset = into.storage_offset() * into.element_size() + within
    word = math.gcd(8, into.element_size())
    sizes = [*(step.size for step in reversed(move.steps)), move.run // word]

    def view(tensor: torch.Tensor, offset: int, strides: Iterable[int]) -> torch.Tensor:
        words = torch.empty(0, dtype=_WORDS[word], device=tensor.device)
        steps = [*(stride // word for stride in strides), 1]
        return words.set_(tensor.untyped_storage(), offset // word, sizes, steps)

    source = view(scratch, move.source, (step.source for step in reversed(move.steps)))
    view(into, offset, (step.destination for step in reversed(move.steps))).copy_(source)
