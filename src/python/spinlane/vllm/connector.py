"""The class that vLLM calls, once in its scheduler and once in each worker. It only passes on."""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from .. import ConfigError
from . import SAFE_WAY, bootstrap, cache
from .messages import Listening, Returned, Step
from .metrics import Prometheus, Stats
from .scheduler import SchedulerSide
from .settings import Settings, secret, uses_cuda_ipc
from .worker import WorkerSide

if TYPE_CHECKING:
    import torch
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput

_log = logging.getLogger("spinlane")

# If vLLM stopped calling one of these, the connector would go on and be wrong.
_HOOKS = {
    KVConnectorBase_V1: (
        "bind_connector_metadata",
        "bind_kv_cache_manager",
        "build_connector_worker_meta",
        "get_handshake_metadata",
        "get_loaded_kv_cache_group_ids",
        "get_transfer_results",
        "has_pending_push_work",
        "has_unordered_loads",
        "on_new_request",
        "register_kv_caches",
        "requires_kv_delivery",
        "restore_kv_caches",
        "set_xfer_handshake_metadata_pp_aware",
        "unregister_kv_caches",
        "update_connector_output",
        "wait_for_save",
    ),
    SupportsHMA: ("request_finished_all_groups",),
    KVCacheSpec: ("slice_for_tp_transfer",),
    Request: ("skip_reading_external_kv", "truncate_block_hashes"),
}


def _check_hooks() -> None:
    missing = [
        f"{c.__name__}.{n}" for c, names in _HOOKS.items() for n in names if not hasattr(c, n)
    ]
    if "failed_recving" not in (f.name for f in dataclasses.fields(KVConnectorTransferResults)):
        missing.append("KVConnectorTransferResults.failed_recving")
    if missing:
        raise ConfigError(
            f"spinlane's KV connector cannot start: this vLLM lacks {', '.join(missing)}. "
            + SAFE_WAY
        )


def _log_as_vllm_does() -> None:
    theirs = logging.getLogger("vllm")
    if theirs.handlers and not _log.handlers:
        _log.handlers, _log.propagate = list(theirs.handlers), False
        _log.setLevel(_log.level or theirs.getEffectiveLevel())


class SpinlaneConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill writes each request's cache into decode's blocks, under a grant of its own.

    However the request ends, decode revokes the grant before vLLM gets the blocks back.
    """

    _cache_hit_source = CacheHitSource.P2P

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        _log_as_vllm_does()
        _check_hooks()
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        cache.check(kv_cache_config)
        self._bootstrap: bootstrap.BootstrapServer | None = None
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config, self._settings)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # With LEGACY_IPC vLLM does not map its cache with CUDA's virtual memory calls. Such memory
        # has no IPC handle, so servers on one host would move it through the CPU. EXPORTS_FD
        # would give it one, but stops the start wherever vLLM cannot map its cache so.
        if uses_cuda_ipc(kv_transfer_config.kv_connector_extra_config):
            return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC
        return KVCacheAccess.REGISTERS

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        # vLLM asks this early, so a refusal need not wait for the cache.
        _check_hooks()
        Settings.of(vllm_config)
        # With heads outermost, a rank's share of a block is one piece.
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        stats = Stats()
        stats.data.update(data or {})
        return stats

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Prometheus:
        return Prometheus(*arguments)

    def shutdown(self) -> None:
        if server := self._bootstrap:
            self._bootstrap = None
            server.close()
        if hasattr(self, "_worker"):
            self._worker.node.close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if not self._settings.sends:
            return
        parallel, signer = self._vllm_config.parallel_config, bootstrap.Signer(secret())
        addresses = {ranks: m.address for ranks, m in metadata.items() if isinstance(m, Listening)}
        if len(addresses) != parallel.world_size:
            raise ConfigError(
                f"spinlane's KV connector got the addresses of {len(addresses)} workers of "
                f"{parallel.world_size}. {SAFE_WAY}"
            )
        name, port = self._kv_transfer_config.engine_id, envs.VLLM_MOONCAKE_BOOTSTRAP_PORT
        entry = signer.entry(parallel.data_parallel_index, name, addresses)
        # One bootstrap server stands beside each API server, as with Mooncake's connector.
        local = parallel.local_engines_only
        if parallel.data_parallel_rank_local if local else parallel.data_parallel_index:
            host = get_ip() if local else parallel.data_parallel_master_ip
            bootstrap.join(host, port, entry, self._settings.timeout)
        else:
            self._bootstrap = self._bootstrap or bootstrap.BootstrapServer(get_ip(), port, signer)
            self._bootstrap.add(entry)
            _log.info("spinlane's bootstrap server is on port %d", self._bootstrap.port)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrive(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.will_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM does not zero these, which would race with the writes.
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.take_step(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(returned := connector_output.kv_connector_worker_meta, Returned):
            self._scheduler.give_back(returned)

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        return self._scheduler.finish(request), None

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.loans)

    has_pending_block_frees = has_pending_push_work

    # In each worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, rank = self._vllm_config, get_tensor_model_parallel_rank()
        self._worker = WorkerSide(config, self._kv_cache_config, self._settings, kv_caches, rank)
        _log.info("spinlane moves this worker's KV cache, under a grant for each request")

    def unregister_kv_caches(self) -> None:
        self._worker.node.unregister()

    def restore_kv_caches(self) -> None:
        self._worker.node.register()

    def get_handshake_metadata(self) -> Listening | None:
        address = self._worker.node.engine.address
        return Listening(address) if address else None

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        # This comes before the step's forward pass, and start_load_kv only after it.
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, *arguments: object, **kwargs: object) -> None:
        self._worker.layer_computed(layer_name)

    def wait_for_save(self) -> None:
        self._worker.step_computed()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results()

    def build_connector_worker_meta(self) -> Returned | None:
        return self._worker.returned()

    def get_kv_connector_stats(self) -> Stats | None:
        reports = self._worker.take_reports() if hasattr(self, "_worker") else []
        return Stats.of(reports) if reports else None
