"""Safetensors files as a state dict, with no copy."""

from __future__ import annotations

import json
import math
import mmap
import os
from pathlib import Path
from typing import Any

import torch

from .._errors import InputError

_DTYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E8M0": "float8_e8m0fnu",
    "F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_BAD_CONTENT = (ValueError, LookupError, TypeError, AttributeError, RecursionError, RuntimeError)


def map_safetensors(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The tensors of a file, of an index of files, or of a model's folder, over mapped memory.

    While they live, replace a file only by renaming another onto it. Changing the tensors leaves
    the files alone.
    """
    tensors: dict[str, torch.Tensor] = {}
    for file in _files(Path(path).expanduser()):
        try:
            mapped = _map(file)
        except (OSError, *_BAD_CONTENT) as error:
            raise InputError(f"cannot read {file} as safetensors: {error}") from error
        if twice := tensors.keys() & mapped.keys():
            raise InputError(f"{min(twice)} is in {file}, and in another file; name one of them")
        tensors |= mapped
    return tensors


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        # A repository may hold the same weights in a second form.
        for name in ("model.safetensors.index.json", "model.safetensors"):
            if (path / name).exists():
                return _files(path / name)
        if files := sorted(path.glob("*.safetensors")):
            return files
        raise InputError(f"there is no safetensors file in {path}")
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (OSError, *_BAD_CONTENT) as error:
        raise InputError(f"cannot read {path} as an index of safetensors: {error!r}") from error


def _map(path: Path) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = 8 + int.from_bytes(memory[:8], "little")
    if start > min(len(memory), _MAX_HEADER_BYTES):
        raise ValueError("it is of another format, or has been cut short")
    header = json.loads(memory[8:start])
    header.pop("__metadata__", None)
    return {name: _tensor(memory, start, name, entry) for name, entry in header.items()}


def _tensor(memory: mmap.mmap, start: int, name: str, entry: dict[str, Any]) -> torch.Tensor:
    if (dtype := getattr(torch, _DTYPES.get(entry["dtype"], ""), None)) is None:
        raise ValueError(f"{name} has the type {entry['dtype']}, which this PyTorch lacks")
    shape, (first, stop) = list(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] == "F4":
        # The file counts numbers, and PyTorch pairs of them.
        shape[-1] //= 2
    count = math.prod(shape)
    if first < 0 or stop - first != count * dtype.itemsize:
        raise ValueError(f"the bytes of {name} do not fit its shape")
    if start + stop > len(memory):
        raise ValueError(f"it has been cut short before the end of {name}")
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=start + first).view(shape)
