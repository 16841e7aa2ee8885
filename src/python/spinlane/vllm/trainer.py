"""The trainer's half of the weight-transfer engine. Importing it registers it with vLLM.

    engine = WeightTransferTrainerFactory.trainer_init(
        SpinlaneTrainerInitInfo(rank=rank), client=client, source=ModuleSource(model)
    )
    engine.send_weights()

Every rank of the trainer makes both calls, and sends its own shards. Rank 0 drives the servers.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base
from vllm.utils.network_utils import get_ip

from .. import InputError, PeerError
from ..weights import Sender, Shard


@dataclass
class SpinlaneTrainerInitInfo(base.TrainerInitInfo):
    """`listen` is where the servers reach this rank: by default vLLM's address of this host.

    A source that computes its tensors is sent `bucket_bytes` at a time. The servers have `timeout`
    seconds for each bucket. `settings` go to spinlane's Engine.
    """

    backend: ClassVar[str] = "spinlane"

    listen: str | None = None
    bucket_bytes: int = 1 << 30
    timeout: float = 600.0
    settings: dict[str, Any] = field(default_factory=dict)


class SpinlaneTrainerWeightTransferEngine(base.TrainerWeightTransferEngine):
    """`client` may be a list, with one for each server. A server's failure then spares the rest."""

    init_info_cls = SpinlaneTrainerInitInfo

    def __init__(self, info: SpinlaneTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info, self._metadata = info, source.metadata
        self._clients = list(client) if isinstance(client, list | tuple) else [client]
        self._is_local = source.implements_iter_local()
        # A module's parameters stay where they are. Another source may reuse one buffer.
        self._is_stable = type(source).iter_local is base.ModuleSource.iter_local
        senders = {rank for meta in self._metadata for rank in self._senders(meta)}
        self._is_shared = senders != {0}
        self._sender = None
        if self.rank in senders:
            where = {} if info.listen else {"advertise": get_ip()}
            self._sender = Sender(info.listen, **where | info.settings)
        addresses = [self._sender and self._sender.address]
        if self._is_shared:
            ours, addresses = addresses[0], [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(addresses, ours)
        tensors = [(m.name, str(m.dtype).removeprefix("torch."), m.shape) for m in self._metadata]
        self._init_info = {"addresses": list(filter(None, addresses)), "tensors": tensors}
        self._threads = ThreadPoolExecutor(len(self._clients), "spinlane-vllm")
        self._rounds = itertools.count()
        self._failed: dict[int, str] = {}

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> Self:
        if source is None or not source.metadata:
            raise InputError("give a source with some weights, such as ModuleSource(model)")
        engine = cls(init_info, client, source)
        try:
            engine._end(engine._begin(engine._introduce))
            engine._check("cannot connect to the trainer")
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def send_weights(self, weight_version: str | None = None) -> None:
        """Raises PeerError on every rank that sends if a server failed, once the rest are updated.

        The next call connects that server again.
        """
        failed_before, self._failed = {id(self._clients[at]) for at in self._failed}, {}

        def start(client: Any) -> None:
            if id(client) in failed_before:
                self._introduce(client)
            client.start_weight_update()

        self._end(self._begin(start))
        # Every rank takes every bucket, as the source may be gathering them.
        for names, state in self._buckets():
            if len(self._failed) < len(self._clients):
                self._update(names, state)
        self._end(self._begin(lambda client: client.finish_weight_update(weight_version)))
        self._check("does not hold the new weights")

    def release(self) -> None:
        """See Sender.release."""
        if self._sender:
            self._sender.release()

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False)
        if self._sender:
            self._sender.close()

    def _introduce(self, client: Any) -> None:
        client.init_weight_transfer_engine(self._init_info)

    def _senders(self, meta: Any) -> Sequence[int]:
        owners: Sequence[int] = meta.owners or (0,)
        return owners if self._is_local and meta.placements else owners[:1]

    def _buckets(self) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """The names of each, which are the same on every rank, and what this one sends of them."""
        tensors = self.source.iter_local() if self._is_local else self.source.iter_full()
        names, state, nbytes = list[str](), dict[str, Any](), 0
        for meta in self._metadata:
            if nbytes >= self._info.bucket_bytes and not self._is_stable:
                yield names, state
                names, nbytes = [], 0
                state.clear()
            names.append(meta.name)
            nbytes += torch.Size(meta.shape).numel() * meta.dtype.itemsize
            if meta.owners is None or self.rank in meta.owners:
                name, tensor = next(tensors, (None, None))
                if name != meta.name or tensor is None:
                    raise InputError(f"the source gives {name} where its metadata has {meta.name}")
                if self.rank in self._senders(meta):
                    state[name] = self._shard(meta, tensor.detach())
        # The source may have work to do behind its last tensor.
        if extra := next(tensors, None):
            raise InputError(f"the source gives {extra[0]}, which its metadata lacks")
        yield names, state

    def _shard(self, meta: Any, tensor: torch.Tensor) -> Shard:
        size, start = list(meta.shape), [0] * len(meta.shape)
        if self._is_local and meta.placements:
            place = torch.unravel_index(torch.tensor(meta.owners.index(self.rank)), meta.mesh_shape)
            for placement, ranks, rank in zip(meta.placements, meta.mesh_shape, place, strict=True):
                if isinstance(placement, base.Shard):
                    dim, chunk = placement.dim, -(-size[placement.dim] // ranks)
                    before = min(chunk * int(rank), size[dim])
                    start[dim], size[dim] = start[dim] + before, min(chunk, size[dim] - before)
        if (tensor.dtype, list(tensor.shape)) != (meta.dtype, size):
            raise InputError(
                f"the source gives {meta.name} as {tensor.dtype} {list(tensor.shape)}, and its "
                f"metadata makes that {meta.dtype} {size}"
            )
        return Shard(tensor if self._is_stable else tensor.clone(), meta.shape, start)

    def _update(self, names: list[str], state: dict[str, Any]) -> None:
        info = {"names": None if self._is_stable else names, "timeout": self._info.timeout}
        calls, answered = self._begin(lambda client: client.update_weights(info)), threading.Event()

        def note(_: object) -> None:
            if all(call.done() for call in calls.values()):
                answered.set()

        for call in calls.values():
            call.add_done_callback(note)
        if self._sender:
            # The servers' own answers say which have failed.
            self._sender.send(
                state, next(self._rounds), timeout=self._info.timeout, cancel=answered
            )
        self._end(calls)

    def _begin(self, call: Callable[[Any], object]) -> dict[int, Future[object]]:
        """On rank 0, starts a call to each server that has not failed."""
        clients = enumerate(self._clients if self.is_sender else ())
        return {at: self._threads.submit(call, c) for at, c in clients if at not in self._failed}

    def _end(self, calls: dict[int, Future[object]]) -> None:
        for at, call in calls.items():
            if error := call.exception():
                answer = getattr(getattr(error, "response", None), "text", "")
                self._failed[at] = f"{error} {answer}".strip()
        if self._is_shared:
            torch.distributed.broadcast_object_list(agreed := [self._failed], 0)
            self._failed = agreed[0]

    def _check(self, what: str) -> None:
        if self._failed:
            raise PeerError("; ".join(f"server {n} {what}: {c}" for n, c in self._failed.items()))


WeightTransferTrainerFactory.register_engine("spinlane", SpinlaneTrainerWeightTransferEngine)
