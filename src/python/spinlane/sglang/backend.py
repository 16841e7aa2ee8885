"""SGLang's Mooncake manager, sender and receiver, with their traffic moved onto spinlane.

Every method here overrides one of SGLang's, and the import fails if that one is missing.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.mamba_utils import mamba2_state_dtype
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.disaggregation.decode import DecodeTransferQueue
from sglang.srt.disaggregation.mooncake import (
    MooncakeKVManager,
    MooncakeKVReceiver,
    MooncakeKVSender,
)
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_ib_devices_for_gpu,
)
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_memory, get_serving
from sglang.srt.utils.network import NetworkAddress
from transformers.utils import cached_file

from .. import Error
from ..mooncake._settings import before_port, split
from ..serving import choose_nics, model_facts
from . import refuse
from .channel import Channel
from .figures import Figures
from .grants import Lease
from .memory import Copies
from .pairing import Pairing
from .rank import Rank, Session
from .workers import Workers

_PROTOCOL = "1"
_ENDED = "the request's prefill half has ended"
_PLACE = "the prefill rank that the bootstrap server names"
# SGLang writes into the rest of a model's configuration, according to its own settings.
_CONFIG_KEYS = [
    "model_type",
    "num_hidden_layers",
    "layer_types",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "kv_lora_rank",
    "rope_theta",
    "rope_parameters",
]
# How soon the control thread notices a teardown.
_RECEIVE_SECONDS = 0.5
_PAIRING_SECONDS = 60.0

_Class = TypeVar("_Class", bound=type)


def _require(owner: type, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise AttributeError(f"{owner.__name__} has no {', '.join(missing)}")


def _overriding(ours: _Class) -> _Class:
    methods = [name for name in vars(ours) if name[:2] != "__" and callable(getattr(ours, name))]
    _require(ours.__bases__[0], *methods)
    return ours


_require(DecodeTransferQueue, "resolve_deferred_releases")
_require(MooncakeKVManager, "_handle_bootstrap_message", "_registered_attn_tp_cp")


class _NoBlacklist(set[str]):
    """After one failed write, SGLang would fail all requests of that decode rank for good. But a
    write also fails when its own request is aborted."""

    def add(self, session: str) -> None:
        pass


def _place(dp: int, pp: tuple[int, int], cp: tuple[int, int], tp: tuple[int, int]) -> str:
    """Each pair is a size and a rank."""
    return f"DP {dp}, PP {pp[1]} of {pp[0]}, CP {cp[1]} of {cp[0]}, TP {tp[1]} of {tp[0]}"


def _facts(manager: Manager) -> dict[str, str]:
    model, cache = model_config_of(manager.server_args), manager.kv_args
    config = {key: getattr(model.hf_text_config, key, None) for key in _CONFIG_KEYS}
    folder = None
    with contextlib.suppress(OSError, ValueError, TypeError):
        where = {"revision": model.revision, "local_files_only": True}
        folder = Path(cached_file(model.model_path, "config.json", **where)).parent
    facts = {
        "the protocol of spinlane.sglang": _PROTOCOL,
        **model_facts(config, folder),
        "--dtype": model.dtype,
        "--kv-cache-dtype": cache.kv_cache_dtype_str,
        "--page-size": cache.page_size,
        "--enable-unified-memory": get_memory().enable_unified_memory,
        "the cache's layout": cache.kv_layout,
        "the sliding window's layout": getattr(cache, "swa_kv_cache_layout", None),
    }
    if StateType.MAMBA in cache.state_types:
        facts["the type of the recurrent state"] = mamba2_state_dtype(model.hf_config)
    if manager.disaggregation_mode.value == "prefill":
        tp, cp = manager._registered_attn_tp_cp()
        facts[_PLACE] = _place(manager.prefill_dp_rank, (manager.pp_size, manager.pp_rank), cp, tp)
    return {name: str(value) for name, value in facts.items() if value is not None}


def _start(manager: Manager) -> Rank:
    """Starts the engine, in the place of the socket that anybody could have sent to."""
    if envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.get() != math.inf:
        refuse("it did not call the plugin before it loaded the model")
    labels = get_serving().served_model_name, manager.disaggregation_mode.value
    gpu = manager.kv_args.gpu_id
    devices = get_ib_devices_for_gpu(manager.kv_args.ib_device, gpu)
    rank = Rank(
        before_port(split(manager.local_ip)[0]),
        envs.MOONCAKE_PROTOCOL.get(),
        choose_nics(devices),
        _facts(manager),
        Figures(*labels, manager.prefill_dp_rank, manager.pp_rank, manager.attn_tp_rank),
        functools.partial(_lose, manager),
    )
    manager.server_socket.close(linger=0)
    manager.rank_port = rank.port
    return rank


def _lose(manager: Manager, channel: Channel) -> None:
    """Prefill gives the channel's requests up. Decode's find out when they are polled."""
    manager.engine.figures.failed("connection", str(channel.failure))
    if manager.disaggregation_mode.value == "prefill":
        for room in manager.engine.leases.rooms_of(channel.peer):
            if manager.check_status(room) != KVPoll.Success:
                manager.conclude_failure(bootstrap_room=room, failure_reason=channel.failure)
        manager.workers.stop(channel.peer)
        return
    # The server may have restarted, with other ports or another layout.
    with manager.connection_lock:
        for key, ranks in list(manager.connection_pool.items()):
            if any(rank["channel"] is channel for rank in ranks):
                del manager.connection_pool[key]
                manager.prefill_info_table.pop(ranks[0]["bootstrap_addr"], None)


def _pairing() -> Pairing:
    """SGLang's own limit for prefill's half holds for decode's too, if the operator has set it."""
    limit = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT
    longest = max(limit.get(), envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get())
    return Pairing(limit.get() if limit.is_set() else _PAIRING_SECONDS, longest)


def _give_up(manager: Manager, room: int, cause: str) -> None:
    """Fails decode's half, and clears the room as prefill's half would have."""
    sender = MooncakeKVSender(manager, "", room, req_has_disagg_prefill_dp_rank=True)
    manager.conclude_failure(bootstrap_room=room, failure_reason=cause)
    sender.clear()


def _messages(manager: Manager) -> Iterator[list[bytes] | None]:
    """Gives the control thread each message's frames, and None whenever there are no more."""
    while True:
        for peer, frames, fields in manager.engine.channels.receive(_RECEIVE_SECONDS):
            manager.last_offer = peer, fields.get("grants", [])
            if "recomputes" in fields:
                with manager.pairing.lock:
                    manager.pairing.be_patient(fields["recomputes"])
            if frames and not manager._handle_bootstrap_message(frames):
                yield frames
        with manager.pairing.lock:
            for room, cause in manager.pairing.overdue():
                _give_up(manager, room, cause)
        manager.engine.figures.log_if_due()
        yield None


@_overriding
class Manager(MooncakeKVManager):
    engine: Rank

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.pairing = _pairing()
        super().__init__(*arguments, **keywords)
        self.failed_sessions = _NoBlacklist()

    def register_to_bootstrap(self) -> None:
        self.init_engine()
        super().register_to_bootstrap()

    def init_engine(self) -> None:
        if not hasattr(self, "engine"):
            self.engine = _start(self)
            self.workers = Workers(self.transfer_worker, self.kv_args.gpu_id)

    def teardown(self) -> None:
        self.workers.stop()
        super().teardown()
        self.engine.engine.close()

    def update_status(self, bootstrap_room: int, status: int) -> None:
        if status == KVPoll.Success:
            # Begun here, it has usually completed by the time that the scheduler looks.
            self.engine.grants.revoke(bootstrap_room, "success")
        super().update_status(bootstrap_room, status)
        if status == KVPoll.Failed:
            self.engine.grants.revoke(bootstrap_room)
            self.engine.leases.end(bootstrap_room)

    def _make_worker_recv(self, socket: object) -> Callable[[], list[bytes] | None]:
        return _messages(self).__next__

    def _send_multipart_locked(
        self, endpoint: str, parts: list[bytes], is_ipv6: bool = False
    ) -> None:
        if channel := self.engine.channels.named(endpoint):
            channel.send_multipart(parts)

    def _on_transfer(self, info: Any) -> None:
        session = info.mooncake_session_id = Session(info.mooncake_session_id)
        peer, offer = self.last_offer
        session.lease = Lease(peer, offer, self.engine.memory, self.engine.figures)
        with self.pairing.lock:
            self.engine.leases.add(info.room, session.lease)
            super()._on_transfer(info)
            # With `prefill_complete` decode asks only once prefill's half has told it to.
            if self.deferred_bootstrap is None and (cause := self.pairing.ask(info.room)):
                _give_up(self, info.room, cause)
            elif self.request_status.get(info.room) == KVPoll.Failed:
                self.conclude_failure(bootstrap_room=info.room, failure_reason=_ENDED)

    def submit_prefill_recompute(self, kv_receiver: Receiver, payload: dict[str, Any]) -> None:
        for info in kv_receiver.bootstrap_infos or []:
            info["channel"].send_multipart([], recomputes=kv_receiver.bootstrap_room)
        super().submit_prefill_recompute(kv_receiver, payload)

    def _queue_transfer_chunk(self, kv_chunk: Any) -> None:
        infos = list(self.transfer_infos.get(kv_chunk.room, {}).values())
        sessions = [info.mooncake_session_id for info in infos]
        ranks = [self.decode_kv_args_table.get(session) for session in sessions]
        # Only SGLang's own workers have the buffers in which decode's context parallelism packs.
        if not ranks or any(rank is None or rank.requires_dcp_relayout for rank in ranks):
            super()._queue_transfer_chunk(kv_chunk)
        else:
            self.workers.put(frozenset(session.lease.peer for session in sessions), kv_chunk)

    def _transfer_copies(self, mooncake_session_id: str, copies: list[Any]) -> int:
        """As SGLang's, which makes a Python integer of every address."""
        ours, theirs = self.transport._registrations, self._peers[mooncake_session_id].remote.bases
        moving = [
            (ours[copy.src][0], theirs[copy.dst], copy.ranges)
            for copy in copies
            if copy.ranges[:, 2].any()
        ]
        return self.engine.write(mooncake_session_id, Copies.of(moving)) if moving else 0

    def _poison_unsettled_send(self, room: int) -> None:
        """A write that has failed is over."""

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        """A prefill server that does not fit fails its own requests, and not this whole server."""
        try:
            return bool(super().try_ensure_parallel_info(bootstrap_addr))
        except (RuntimeError, ValueError, AssertionError) as error:
            cause = f"prefill at {bootstrap_addr} does not fit this server: {error}"
        self.engine.figures.failed("connection", cause)
        for room in list(self.addr_to_rooms_tracker.get(bootstrap_addr, ())):
            self.record_failure(room, cause)
            self.update_status(room, KVPoll.Failed)
        return False

    def _resolve_rank_mapping(self, info: Any) -> None:
        """Refuses what SGLang would take, and then fill with the wrong heads."""
        theirs, ours = info.attn_tp_size, self.attn_tp_size
        sizes = f"attention TP is {theirs} at prefill and {ours} at decode"
        if min(theirs, ours) < 1 or max(theirs, ours) % min(theirs, ours):
            raise ValueError(f"{sizes}, and one must be a multiple of the other")
        super()._resolve_rank_mapping(info)

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        return self.engine.grants.revoke(bootstrap_room)


@_overriding
class Sender(MooncakeKVSender):
    def __init__(
        self,
        mgr: Manager,
        bootstrap_addr: str,
        bootstrap_room: int,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        with mgr.pairing.lock:
            cause = mgr.pairing.open(bootstrap_room, self)
        super().__init__(mgr, bootstrap_addr, bootstrap_room, *arguments, **keywords)
        if cause:
            mgr.conclude_failure(bootstrap_room=bootstrap_room, failure_reason=cause)

    def _poll_with_status(self, check_status: Callable[[int], int]) -> int:
        status: int = super()._poll_with_status(check_status)
        if status == KVPoll.Failed and not self.kv_mgr.engine.leases.end(self.bootstrap_room):
            # What it was while it was being written.
            return int(KVPoll.WaitingForInput)
        return status

    def clear(self) -> None:
        """SGLang frees the pages next, also when it was another rank that failed."""
        manager, room = self.kv_mgr, self.bootstrap_room
        if self._owns_bootstrap_room:
            manager.engine.leases.wait(room)
        with manager.pairing.lock:
            status = manager.check_status(room)
            if manager.deferred_bootstrap is None and status not in (KVPoll.Success, KVPoll.Failed):
                manager.conclude_failure(bootstrap_room=room, failure_reason=_ENDED)
            manager.pairing.close(room, self, None if status == KVPoll.Success else _ENDED)
            super().clear()


def _fail(receiver: Receiver, cause: str) -> None:
    receiver.kv_mgr.record_failure(receiver.bootstrap_room, cause)
    receiver.kv_mgr.update_status(receiver.bootstrap_room, KVPoll.Failed)
    receiver.invalidate_cached_bootstrap_infos()


@_overriding
class Receiver(MooncakeKVReceiver):
    bootstrap_infos: list[dict[str, Any]] | None = None
    _will_be_held = False

    def _get_bootstrap_info_from_server(self, dp: int, cp: int, tp: int, pp: int) -> Any:
        """Anybody can tell the bootstrap server anything, so the rank must confirm its place."""
        if (info := super()._get_bootstrap_info_from_server(dp, cp, tp, pp)) is None:
            return None
        sizes = self.prefill_info
        place = _place(dp, (sizes.pp_size, pp), (sizes.attn_cp_size, cp), (sizes.attn_tp_size, tp))
        try:
            address = NetworkAddress(info["rank_ip"], info["rank_port"]).to_host_port_str()
            channel = self.kv_mgr.engine.channels.connect(address, {_PLACE: place})
        except (Error, LookupError, TypeError, ValueError) as error:
            self.kv_mgr.engine.figures.failed("connection", f"{self.bootstrap_addr}: {error!r}")
            return None
        return info | {"channel": channel, "bootstrap_addr": self.bootstrap_addr}

    @classmethod
    def _connect_to_bootstrap_server(cls, bootstrap_info: dict[str, Any]) -> tuple[Channel, Any]:
        return bootstrap_info["channel"], contextlib.nullcontext()

    def _send_bootstrap_message(
        self, *, bootstrap_info: dict[str, Any], message: list[bytes], operation: str
    ) -> bool:
        channel, grants = bootstrap_info["channel"], []
        if operation == "send_metadata" and not bootstrap_info["is_dummy"]:
            try:
                grants = self.kv_mgr.engine.grants.grant(self.bootstrap_room, channel.peer)
            except Error as error:
                _fail(self, f"cannot grant the cache to {channel.name}: {error}")
                return False
        channel.send_multipart(message, grants=grants)
        return True

    def _poll(self) -> int:
        status: int = super()._poll()
        grants, room = self.kv_mgr.engine.grants, self.bootstrap_room
        if status == KVPoll.Success:
            return status if grants.revoke(room, "success") else int(KVPoll.Transferring)
        if status == KVPoll.Failed:
            return status
        for info in self.bootstrap_infos or []:
            if not info["channel"].is_ready:
                # Decode allocates no pages for it yet.
                status = KVPoll.Bootstrapping
            if cause := info["channel"].failure:
                if self.kv_mgr.check_status(room) != KVPoll.Success:
                    _fail(self, cause)
                return self._poll()
        return status

    def failure_exception(self) -> None:
        """SGLang then holds the pages until `is_abort_release_safe`, so this need not wait."""
        self._will_be_held = True
        try:
            super().failure_exception()
        finally:
            self._will_be_held = False

    def clear(self) -> None:
        """Ends every request, so that no other way to its pages can skip the revocation."""
        grants = self.kv_mgr.engine.grants
        (grants.revoke if self._will_be_held else grants.wait)(self.bootstrap_room)
        super().clear()
