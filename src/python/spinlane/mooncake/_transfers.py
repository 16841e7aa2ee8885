"""TransferEngine's many ways to read and write, which all come down to three."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from .._errors import ClosedError, Error, TimedOutError
from .._foreign import current_stream
from .._native import Mooncake, MooncakeBatch
from ._settings import log
from ._types import TransferNotify, TransferOpcode, pack

if TYPE_CHECKING:
    from typing_extensions import Buffer

Numbers: TypeAlias = "Sequence[int] | Buffer"
# The peer, whether it is a write, the local addresses, the remote ones, and the lengths.
Pieces: TypeAlias = tuple[str, bool, object, object, object]

# Mooncake's return codes.
FAILED = -1
_TIMED_OUT = -2


def failed(call: str, error: object, code: int = FAILED) -> int:
    log.error("%s failed: %s", call, error)
    return code


def _is_write(opcode: TransferOpcode) -> bool:
    return TransferOpcode(opcode) == TransferOpcode.Write


def _words(pieces: Pieces) -> str:
    return f"{'a write to' if pieces[1] else 'a read from'} {pieces[0]}"


class Transfers:
    def __init__(self) -> None:
        self._native: Mooncake | None = None
        self._batches: dict[int, tuple[MooncakeBatch, str]] = {}
        self._ids = itertools.count(1)

    def _started(self) -> Mooncake:
        if self._native is None:
            raise ClosedError("the engine has not been initialized")
        return self._native

    def _transfer(self, pieces: Pieces, notify: TransferNotify | None = None) -> int:
        try:
            self._started().transfer(pieces, b"" if notify is None else pack(notify))
        except Error as error:
            return failed(_words(pieces), error)
        return 0

    def _submit(self, pieces: Pieces) -> int:
        try:
            batch = self._started().submit(pieces)
        except Error as error:
            return failed(_words(pieces), error, 0)
        self._batches[number := next(self._ids)] = batch, _words(pieces)
        return number

    def _in_stream(self, pieces: Pieces, stream: int) -> None:
        try:
            self._started().transfer_in_stream(pieces, current_stream(None, False)[0], stream)
        except Error as error:
            raise RuntimeError(f"{_words(pieces)} failed: {error}") from error

    def _status(self, batch_id: int, waits: bool) -> int:
        if not (entry := self._batches.get(batch_id)):
            return failed("asking for a status", f"no batch has the id {batch_id}, or it has ended")
        try:
            if waits:
                entry[0].wait()
            elif not entry[0].poll():
                return 0
            status = 1
        except Error as error:
            status = failed(
                entry[1], error, _TIMED_OUT if isinstance(error, TimedOutError) else FAILED
            )
        self._batches.pop(batch_id, None)
        return status

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while a batch runs. Then, once: 1 if it has succeeded, -2 if it timed out, or -1."""
        return self._status(batch_id, waits=False)

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Waits until every batch has ended, and returns 0 if all have succeeded."""
        statuses = [self._status(batch_id, waits=True) for batch_id in dict.fromkeys(batch_ids)]
        return 0 if all(status == 1 for status in statuses) else FAILED

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Returns 0 once the peer's CPU and GPU can see the bytes."""
        return self._transfer((target_hostname, True, [buffer], [peer_buffer_address], [length]))

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Returns 0 once this process's CPU and GPU can see the bytes."""
        return self._transfer((target_hostname, False, [buffer], [peer_buffer_address], [length]))

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """A read or a write. If it succeeds, the peer's get_notifies has `notify`."""
        return self._transfer(
            (target_hostname, _is_write(opcode), [buffer], [peer_buffer_address], [length]), notify
        )

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
    ) -> int:
        """As transfer_sync_write. If the peer has not registered a piece, nothing is written."""
        return self._transfer((target_hostname, True, buffers, peer_buffer_addresses, lengths))

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
    ) -> int:
        """As transfer_sync_read. If the peer has not registered a piece, nothing is read."""
        return self._transfer((target_hostname, False, buffers, peer_buffer_addresses, lengths))

    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_sync_read_arrays = batch_transfer_sync_read

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """As transfer_sync, for many pieces."""
        return self._transfer(
            (target_hostname, _is_write(opcode), buffers, peer_buffer_addresses, lengths), notify
        )

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Starts a write, and returns the id for its status, or 0 if it cannot start."""
        return self._submit((target_hostname, True, [buffer], [peer_buffer_address], [length]))

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
    ) -> int:
        """As transfer_submit_write, for many pieces."""
        return self._submit((target_hostname, True, buffers, peer_buffer_addresses, lengths))

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
    ) -> int:
        """Starts a read, and returns the id for its status, or 0 if it cannot start."""
        return self._submit((target_hostname, False, buffers, peer_buffer_addresses, lengths))

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: TransferOpcode,
        transport_hint: str = "",
    ) -> int:
        """Starts a read or a write, and returns the id for its status, or 0."""
        return self._submit(
            (target_hostname, _is_write(opcode), buffers, peer_buffer_addresses, lengths)
        )

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        """Writes behind the work that is in a CUDA stream, and ahead of what enters it later.

        Where the transfer needs a kernel of the engine's, the call returns only at its end. It
        raises RuntimeError for a failure. One that comes after it has returned ends the process.
        """
        self._in_stream(
            (target_hostname, True, [buffer], [peer_buffer_address], [length]), stream_ptr
        )

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        """As transfer_write_on_cuda, for a read."""
        self._in_stream(
            (target_hostname, False, [buffer], [peer_buffer_address], [length]), stream_ptr
        )

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        """As transfer_write_on_cuda, for many pieces."""
        self._in_stream(
            (target_hostname, True, buffers, peer_buffer_addresses, lengths), stream_ptr
        )

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        """As transfer_read_on_cuda, for many pieces."""
        self._in_stream(
            (target_hostname, False, buffers, peer_buffer_addresses, lengths), stream_ptr
        )
