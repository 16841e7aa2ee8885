"""The weight-transfer engine in each of vLLM's workers. It runs on the model's thread.

vLLM's load plan says which boxes of a checkpoint's tensors this rank holds, and where. Those are
read straight into place. What a loader casts or reorders arrives whole, and goes to the loader.
"""

from __future__ import annotations

import contextlib
import logging
import socket
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from .. import InputError
from ..weights import MismatchError, Receiver, Shard, map_safetensors
from .cache import model_folder

_log = logging.getLogger("spinlane")


@dataclass
class InitInfo(WeightTransferInitInfo):
    addresses: list[str]
    """Of the trainer's Senders."""
    tensors: list[tuple[str, str, list[int]]] | None = None
    """The name, type and shape of each. Without them, every rank reads every tensor whole."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    names: list[str] | None = None
    """Those that the trainer sends now, if not all."""
    timeout: float = 600.0
    """For how long the trainer may take to call `send`."""


class SpinlaneWeightTransferEngine(WeightTransferEngine):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._receiver: Receiver | None = None
        self._tensors: list[ParamMeta] = []
        self._plan: Any = None
        self._shards: dict[str, list[Shard]] | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        self._tensors = [
            ParamMeta(name, getattr(torch, dtype), tuple(shape))
            for name, dtype, shape in init_info.tensors or ()
        ]
        self._check_shapes()
        server = self.vllm_config.instance_id
        self._receiver = Receiver(
            init_info.addresses,
            name=f"rank {self.parallel_config.rank} of {server} on {socket.gethostname()}",
        )

    def start_weight_update(self) -> None:
        self._connected()
        reload.start_reload(self.model)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        receiver = self._connected()
        try:
            shards = self._in_place() if self.model is self._default_model else {}
            if update_info.names is not None:
                shards = {name: shards[name] for name in update_info.names if name in shards}
            receiver.receive(
                shards,
                rest=self.model.load_weights,
                device=self.device,
                timeout=update_info.timeout,
            )
        except BaseException:
            # Each rank of the trainer learns at once that this one will read no more.
            self.shutdown()
            raise
        for name in shards:
            for write in self._plan.entries[name].writes:
                mark_loaded(self.model, ".".join(filter(None, (write.module, write.tensor))))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        # vLLM's own version of this method fails on a CPU.
        if torch.device(self.device).type == "cuda":
            torch.cuda.synchronize(self.device)

    def finish_weight_update(self) -> None:
        if self._receiver and self.model_config.enable_sleep_mode:
            # A NIC would keep the memory that a sleep is meant to free.
            self._receiver.release()
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        receiver, self._receiver, self._plan, self._shards = self._receiver, None, None, None
        if receiver:
            receiver.close()

    def _connected(self) -> Receiver:
        if not self._receiver:
            raise InputError("no trainer is connected; call init_weight_transfer_engine")
        return self._receiver

    def _check_shapes(self) -> None:
        """Against the server's checkpoint: a loader takes its part of too large a tensor."""
        loaded = {}
        with contextlib.suppress(InputError):
            loaded = map_safetensors(folder) if (folder := model_folder(self.vllm_config)) else {}
        for meta in self._tensors:
            # A scale may be a number, or a list of one.
            if (ours := loaded.get(meta.name)) is not None and ours.squeeze().shape != tuple(
                size for size in meta.shape if size != 1
            ):
                raise MismatchError(
                    f"{meta.name} is {list(meta.shape)} at the trainer and {list(ours.shape)} here"
                )

    def _in_place(self) -> dict[str, list[Shard]]:
        """The plan holds for every update, and can only be made during one."""
        if self._shards is None:
            try:
                reload.check_plannable(self.model)
                self._plan = reload.plan_loads(self.model, self._tensors) if self._tensors else None
            except RuntimeError as error:
                # With a cause, a loader has refused a name, and would do so again.
                if isinstance(error.__cause__, LookupError | ValueError):
                    cause = f"the trainer's tensors do not fit this model: {error.__cause__!r}"
                    raise MismatchError(cause) from error
                _log.warning("this rank reads every tensor whole: %s", error)
            found = {meta.name: _shards(self._plan, meta) for meta in self._tensors if self._plan}
            self._shards = {name: shards for name, shards in found.items() if shards is not None}
        return self._shards


def _shards(plan: Any, meta: ParamMeta) -> list[Shard] | None:
    """Where this rank holds parts of a checkpoint's tensor as they are, unless it changes one."""
    if (places := plan.get_dest(meta.name)) is None:
        return None
    shards = []
    for box, tensor in places:
        size = tuple(stop - start for start, stop in box)
        if (tensor.dtype, tensor.shape) != (meta.dtype, size):
            return None
        shards.append(Shard(tensor, meta.shape, [start for start, _ in box]))
    return shards
