"""Keeps a PyTorch storage's bytes where they are.

Holding a storage does not hold its allocation: a resize frees that, and so does a move to shared
memory. PyTorch refuses the first for a storage that it has marked as not resizable.
"""

import ctypes
import functools
import sys
from typing import Any, NoReturn

from ._errors import InputError

# What `share_memory_` and torch.multiprocessing call, to move a host storage.
_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")

# More than a storage's C++ object has before the mark.
_MAX_OFFSET = 128


def _byte(storage: Any, offset: int) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(storage._cdata + offset)


@functools.cache
def _mark_offset() -> int:
    """Where a storage has its mark, which Python can read but set only for host memory.

    It is the byte in which two scratch storages differ so, and which changes `resizable()`.
    """
    torch = sys.modules["torch"]
    free = torch.UntypedStorage(1, device="cpu")
    fixed = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    for offset in range(_MAX_OFFSET):
        if (_byte(free, offset).value, _byte(fixed, offset).value) == (1, 0):
            _byte(free, offset).value = 0
            is_mark = not free.resizable()
            _byte(free, offset).value = 1
            if is_mark:
                return offset
    raise InputError(
        f"cannot keep a tensor of PyTorch {torch.__version__} from being resized; "
        "register spinlane.Address(tensor.data_ptr(), tensor.nbytes), and keep it in place"
    )


def _refuse_move(*_arguments: object, **_keywords: object) -> NoReturn:
    raise RuntimeError("cannot move a storage that spinlane has registered; close its region first")


def fix(storage: Any) -> object:
    """While the result lives, the storage can be neither resized nor moved."""
    return _Fixed(storage, _byte(storage, _mark_offset()))


class _Fixed:
    __slots__ = ("holds", "mark", "storage")

    def __init__(self, storage: Any, mark: ctypes.c_uint8) -> None:
        self.storage, self.mark = storage, mark
        # PyTorch has one Python object for a storage, so this counts all of its registrations.
        self.holds = vars(storage).setdefault("_spinlane_holds", set())
        self.holds.add(id(self))
        self.fix()

    def fix(self) -> None:
        if self.storage.resizable():
            self.mark.value, self.storage._spinlane_marked = 0, True
        if not (self.storage.is_cuda or self.storage.is_shared()):
            vars(self.storage).update(dict.fromkeys(_MOVES, _refuse_move))

    def __del__(self) -> None:
        self.holds.discard(id(self))
        if self.holds:
            return
        state = vars(self.storage)
        for name in _MOVES:
            state.pop(name, None)
        # On the host the mark stays, since a NumPy view that was made meanwhile relies on it.
        if state.pop("_spinlane_marked", False) and self.storage.is_cuda:
            self.mark.value = 1
        # Another thread may have registered it just now.
        if self.holds:
            self.fix()
