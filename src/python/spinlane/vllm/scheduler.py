"""The half of the connector in vLLM's scheduler: which blocks move, and who holds them."""

from __future__ import annotations

import hashlib
import itertools
import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.request import RequestStatus

from . import cache
from .messages import Claims, Returned, Source, Step
from .settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

_log = logging.getLogger("spinlane")
_MAX_TEXT = 512
_LATER_SAMPLE = re.compile(r"[1-9]\d*_")
_COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Load:
    tokens: int
    local_tokens: int = 0
    started: bool = False


class SchedulerSide:
    def __init__(self, config: VllmConfig, caches: KVCacheConfig, settings: Settings) -> None:
        self.manager: KVCacheManager = None
        self._config, self._caches, self._settings = config, caches, settings
        self._layerwise = settings.layerwise
        self._tied = cache.is_tied_to_its_end(caches)
        # Decode computes the prompt's last token itself, from the state or window before it.
        self._held_back = max(int(self._tied), config.num_reprefillable_tokens)
        self._step = Step()
        self._loads: dict[str, _Load] = {}
        self._offers: dict[str, Request] = {}
        self._numbers = itertools.count()
        self.loans: dict[int, list[KVCacheBlock]] = {}
        self._returned: Counter[int] = Counter()

    def arrive(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            # vLLM itself would stop at any other type.
            request.kv_transfer_params = None
        elif _LATER_SAMPLE.match(request.request_id):
            # With n > 1 each sample is a request with the same params. Only the first has a part
            # in the transfer, and the others compute their prompt or find it cached.
            pass
        elif params.get("do_remote_prefill"):
            self._expect(request, params)
        elif params.get("do_remote_decode"):
            self._offer(request, params)

    def _expect(self, request: Request, params: dict[str, Any]) -> None:
        keys = "transfer_id", "remote_bootstrap_addr", "remote_engine_id"
        fault = _fault(params, keys) if self._settings.loads else "this server is a kv_producer"
        if params.get("do_remote_decode"):
            fault = "it has both do_remote_prefill and do_remote_decode"
        self._loads[request.request_id] = _Load(request.num_prompt_tokens - self._held_back)
        self._step.expected[request.request_id] = fault or Source(*(params[key] for key in keys))

    def _offer(self, request: Request, params: dict[str, Any]) -> None:
        fault = _fault(params, ["transfer_id"])
        if not self._settings.sends:
            fault = "this server is a kv_consumer"
        elif request.resumable:
            fault = "its prompt is streamed, and may still grow"
        if fault:
            _log.warning("request %s sends no cache: %s", request.request_id, fault)
            return
        if 0 < self._held_back < request.num_prompt_tokens and not request.skip_reading_external_kv:
            self._shorten(request)
        self._offers[request.request_id] = request
        claims = _claims(request, request.num_prompt_tokens, media=True)
        self._step.offered[request.request_id] = params["transfer_id"], claims

    def _shorten(self, request: Request) -> None:
        request.num_prompt_tokens = tokens = request.num_prompt_tokens - self._held_back
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = request.prompt_token_ids[:tokens]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        del request._all_token_ids[tokens:]
        request.max_tokens = 1
        lookahead = self._config.num_hash_lookahead_tokens
        request.truncate_block_hashes(self._caches.hash_block_size, lookahead)

    def will_load(self, request: Request) -> bool:
        load = self._loads.get(request.request_id)
        return load is not None and not load.started

    def match(self, request: Request, local_tokens: int) -> int:
        if not self.will_load(request):
            return 0
        load = self._loads[request.request_id]
        load.local_tokens = local_tokens
        return max(load.tokens - local_tokens, 0)

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        if not self.will_load(request):
            return
        load = self._loads[request.request_id]
        load.started = True
        if not external_tokens:
            self._step.aborted.add(request.request_id)
            return
        tokens = load.local_tokens + external_tokens
        # Blocks that hit the prefix cache are other requests' too.
        wanted = [cache.ids(group, but_cached=True) for group in blocks.blocks]
        # What is loaded is then cached under this request's media, if there is a prefix cache.
        media = bool(request.mm_features and self._config.cache_config.enable_prefix_caching)
        claims = _claims(request, tokens if self._tied else load.tokens, media)
        self._step.started[request.request_id] = cache.tables(self._caches, wanted, tokens), claims

    def finish(self, request: Request) -> bool:
        """Whether vLLM must hold the request's blocks. It does so unasked while they load."""
        name = request.request_id
        if self._loads.pop(name, None):
            self._step.aborted.add(name)
        if self._offers.pop(name, None) is None:
            return False
        tokens, computed = request.num_prompt_tokens, request.num_computed_tokens
        if request.status not in _COMPLETE or computed < tokens:
            self._step.withdrawn[name] = f"its request has ended as {request.status.name}"
        elif self._tied and computed > tokens:
            self._step.withdrawn[name] = "its request went past the prompt; set max_tokens to 1"
        else:
            held = [cache.ids(group) for group in self.manager.get_blocks(name).blocks]
            self._step.finished[name] = cache.tables(self._caches, held, tokens)
        return name in self._step.finished

    def take_step(self, output: SchedulerOutput) -> Step:
        step, self._step = self._step, Step()
        # Another connector's load may yet fail, and the step's blocks be computed again.
        self._layerwise &= not output.has_sync_kv_loads
        pinned: list[KVCacheBlock] = []
        for name, scheduled in output.num_scheduled_tokens.items() if self._offers else ():
            request = self._offers.get(name)
            if request and request.num_computed_tokens < request.num_prompt_tokens:
                final = self._final_after(request, request.num_computed_tokens + scheduled)
                step.lent[name] = [cache.ids(group) for group in final]
                pinned += itertools.chain(*final)
        if pinned:
            # A preemption or an abort frees a request's blocks at once, while a write reads them.
            self.manager.block_pool.touch(pinned)
            step.loan = next(self._numbers)
            self.loans[step.loan] = pinned
        return step

    def _final_after(self, request: Request, tokens: int) -> list[list[KVCacheBlock]]:
        """In each group, the blocks that will not change once so many tokens are computed."""
        final = []
        held = self.manager.get_blocks(request.request_id).blocks
        for group, blocks in zip(self._caches.kv_cache_groups, held, strict=True):
            count = 0
            if self._layerwise and cache.manager(group) == cache.FULL:
                whole = -(-request.num_prompt_tokens // group.block_size)
                count = whole if tokens >= request.num_prompt_tokens else tokens // group.block_size
            final.append(list(blocks[:count]))
        return final

    def give_back(self, returned: Returned) -> None:
        self._returned += returned.loans
        for loan in returned.loans:
            if self._returned[loan] == self._config.parallel_config.world_size:
                del self._returned[loan]
                self.manager.block_pool.free_blocks(reversed(self.loans.pop(loan)))


def _fault(params: dict[str, Any], keys: Iterable[str]) -> str | None:
    for key in keys:
        value = params.get(key)
        if not (isinstance(value, str) and 0 < len(value) <= _MAX_TEXT and value.isprintable()):
            return f"{key} of kv_transfer_params must be 1 to {_MAX_TEXT} printable characters"
    return None


def _claims(request: Request, tokens: int, media: bool) -> Claims:
    """What the cache is of. A transfer id alone must not give one prompt another's cache."""
    digest = hashlib.sha256(array("q", (request.prompt_token_ids or [])[:tokens]))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy())
    claims: Claims = {
        "length": tokens,
        "prompt": digest.hexdigest(),
        "LoRA adapter": request.lora_request and request.lora_request.lora_name,
    }
    if media:
        claims["media"] = [feature.identifier for feature in request.mm_features]
    return claims
