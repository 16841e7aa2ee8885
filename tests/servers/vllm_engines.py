"""vLLM's own scheduler, cache planning and allocation around the connector, in one process.

In place of a model, each step checks every byte of context that a model would read, and then writes
bytes that depend on the prompt so far, the layer and the head. So any rank count is cheap.
"""

import itertools
import json
import os
import pickle
import zlib
from unittest import mock

import numpy as np
import torch
from processes import free_port, open_url, until
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.mamba.mamba_utils import create_conv_temporal_state_spec
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache
from vllm_plugins import cpu_kernels

import spinlane.vllm
from spinlane.vllm import SpinlaneConnector, connector

WINDOW = 40
CONV = {"q": 12, "k": 12, "v": 24}
_names = (f"request-{number}" for number in itertools.count())


def pattern(seeds, heads, nbytes):
    """Bytes of shape (heads, seeds, nbytes)."""
    mixed = np.add.outer(np.asarray(heads) * 7919, seeds)[..., None] + np.arange(nbytes) * 104729
    return torch.from_numpy((mixed * 48271 % 2147483647 >> 8).astype(np.uint8))


def shard(total, rank, size):
    """A rank's heads. Ranks that outnumber them hold a copy of one each."""
    first = rank * total // size
    return range(first, first + max(total // size, 1))


class Engine:
    """`layers` has a letter for each: Full, Sliding, Latent (MLA), or Recurrent state."""

    def __init__(
        self, folder, role, layers="FF", *, tp=1, pp=1, heads=4, head_size=8, dtype="float32",
        block_size=16, kernel_block_size=None, blocks=128, layout="LBHNC", prefix_caching=False,
        chunk=2048, conv_dim_first=False, policy="fail", extra=None, port=None, model=None,
        parallel=None,
    ):  # fmt: skip
        self.kinds, self.tp, self.heads, self.conv_dim_first = layers, tp, heads, conv_dim_first
        self.port, self.wrong, self.reports = port or free_port(), [], []
        self.computed, self.ended, self.after_layer = {}, {}, None
        folder = folder / f"model-{free_port()}"
        folder.mkdir()
        hf = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 384}
        hf |= {"num_attention_heads": 24, "num_hidden_layers": len(layers), **(model or {})}
        (folder / "config.json").write_text(json.dumps(hf))
        self.config = config = VllmConfig(
            model_config=ModelConfig(
                str(folder), dtype=dtype, max_model_len=512, skip_tokenizer_init=True,
                enforce_eager=True,
            ),
            cache_config=CacheConfig(block_size=block_size, enable_prefix_caching=prefix_caching),
            scheduler_config=SchedulerConfig(
                max_model_len=512, is_encoder_decoder=False, max_num_seqs=8,
                max_num_batched_tokens=chunk, async_scheduling=False,
            ),
            parallel_config=ParallelConfig(tensor_parallel_size=tp, pipeline_parallel_size=pp),
            device_config=DeviceConfig("cpu"),
            kv_transfer_config=KVTransferConfig(
                kv_connector="SpinlaneConnector", kv_role=role, kv_load_failure_policy=policy,
                kv_connector_extra_config=extra or {},
            ),
        )  # fmt: skip
        for key, value in (parallel or {}).items():
            setattr(config.parallel_config, key, value)
        config.cache_config.kv_cache_layout = layout
        config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = blocks
        stages = [
            {
                f"model.layers.{n}.attn": self._layer(layers[n], head_size, getattr(torch, dtype))
                for n in shard(len(layers), stage, pp)
            }
            for stage in range(pp)
        ]
        wanted = [stage for stage in stages for _ in range(tp)]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, wanted)
        whole, own = kv_cache_planning.plan_kv_cache(config, wanted, [1 << 30] * tp * pp, groups)
        size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(whole, config)
        alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            whole, config, size, hash_size
        )
        for each in (whole, *own):
            each.hash_block_size, each.cache_hit_alignment_tokens = hash_size, alignment
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, 0)
        self.scheduler = Scheduler(config, whole, StructuredOutputManager(config), size, hash_size)
        self.aggregator = KVOutputAggregator(tp * pp)
        self.workers = []
        for number, caches in enumerate(own):
            kernel = kernel_block_size and [kernel_block_size] * len(groups)
            tensors = allocate_kv_cache(caches, torch.device("cpu"), KVCacheLayout[layout], kernel)
            worker = SpinlaneConnector(config, KVConnectorRole.WORKER, caches)
            with mock.patch.object(connector, "get_tensor_model_parallel_rank") as rank:
                rank.return_value = number % tp
                worker.register_kv_caches(tensors)
            self.workers.append((worker, caches, tensors))
        ranks = {
            divmod(n, tp): w.get_handshake_metadata() for n, (w, *_) in enumerate(self.workers)
        }
        with mock.patch.dict(os.environ, VLLM_MOONCAKE_BOOTSTRAP_PORT=str(self.port)):
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(ranks)

    def _layer(self, kind, head_size, dtype):
        block_size = self.config.cache_config.block_size
        if kind == "L":
            spec = MLAAttentionSpec(block_size, num_kv_heads=1, head_size=24, dtype=dtype)
            return managers.FullAttentionManager.layer_config(spec)
        heads = max(self.heads // self.tp, 1)
        spec = AttentionSpec(block_size, num_kv_heads=heads, head_size=head_size, dtype=dtype)
        if kind == "F":
            return managers.FullAttentionManager.layer_config(spec)
        if kind == "S":
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
        parts = {name: channels // self.tp for name, channels in CONV.items()}
        conv = (sum(parts.values()), 3)[:: 1 if self.conv_dim_first else -1]
        shapes = conv, (12 // self.tp, 5)
        spec = MambaSpec(512, shapes, (dtype, dtype), page_size_padded=spec.page_size_bytes)
        spec = create_conv_temporal_state_spec(spec, parts, self.conv_dim_first)
        return managers.MambaManager.layer_config(spec)

    def close(self):
        self.scheduler.connector.shutdown()
        for worker, *_ in self.workers:
            worker.shutdown()

    def add(self, prompt, tokens, params=None, name=None):
        sampling = SamplingParams(max_tokens=tokens, extra_args={"kv_transfer_params": params})
        name = name or next(_names)
        request = Request(name, list(prompt), sampling, None, block_hasher=self.hasher)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def is_idle(self):
        return not self.scheduler.has_requests()

    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def step(self):
        if self.is_idle():
            return
        plan = self.scheduler.schedule()
        for name, count in plan.num_scheduled_tokens.items():
            self.computed[name] = self.computed.get(name, 0) + count
        names = list(plan.num_scheduled_tokens)
        sampled = [[] if self.scheduler.requests[n].is_prefill_chunk else [7] for n in names]
        outputs = []
        for number, (worker, caches, tensors) in enumerate(self.workers):
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(plan.kv_connector_metadata)))
            for layer in sorted(tensors):
                for name, count in plan.num_scheduled_tokens.items():
                    self._compute(number % self.tp, caches, layer, tensors[layer], name, count)
                if names and self.kinds[int(layer.split(".")[2])] != "R":
                    worker.save_kv_layer(layer, tensors[layer], None)
                if names and self.after_layer:
                    self.after_layer(layer)
            worker.wait_for_save()
            results = worker.get_transfer_results(plan.finished_req_ids)
            if stats := worker.get_kv_connector_stats():
                self.reports += stats.data["reports"]
            output = KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            worker.clear_connector_metadata()
            outputs.append(ModelRunnerOutput(names, sampled, kv_connector_output=output))
        self.scheduler.update_from_output(plan, self.aggregator.aggregate(outputs))

    def _compute(self, rank, caches, layer, tensor, name, count):
        request = self.scheduler.requests[name]
        stop = request.num_computed_tokens
        start, kind = stop - count, self.kinds[int(layer.split(".")[2])]
        group = next(n for n, g in enumerate(caches.kv_cache_groups) if layer in g.kv_cache_specs)
        blocks = np.array(self.scheduler.kv_cache_manager.get_block_ids(name)[group])
        tokens = [int(token).to_bytes(4) for token in request.all_token_ids[:stop]]
        seeds = itertools.accumulate(
            tokens, lambda c, t: zlib.crc32(t, c), initial=zlib.crc32(layer.encode())
        )
        seeds = np.array(list(seeds)[1:])
        page = tensor.view(torch.uint8)
        if kind == "R":
            spec = caches.kv_cache_groups[group].kv_cache_specs[layer]
            conv, state = (part[blocks[0]] for part in spec.split_states(page))
            conv = conv if self.conv_dim_first else conv.T
            ends = itertools.accumulate(CONV.values(), initial=0)
            rows = [
                at + c
                for at, n in zip(ends, CONV.values(), strict=False)
                for c in shard(n, rank, self.tp)
            ]
            for view, heads in ((conv, rows), (state, shard(12, rank, self.tp))):
                before, after = pattern(seeds[[start - 1, -1]], heads, view.shape[1]).unbind(1)
                if start and not torch.equal(view, before.to(view.dtype)):
                    self.wrong.append((name, layer))
                view.copy_(after)
            return
        heads = [0] if kind == "L" else shard(self.heads, rank, self.tp)
        first = max(start - WINDOW + 1, 0) if kind == "S" else 0
        positions, size = np.arange(first, stop), caches.kv_cache_groups[group].block_size
        slots = blocks[positions // size] * size + positions % size
        pages, rows = np.divmod(slots, page.shape[2])
        right, known = pattern(seeds[first:], heads, page.shape[3]).transpose(0, 1), start - first
        if not torch.equal(page[pages[:known], :, rows[:known]], right[:known]):
            self.wrong.append((name, layer))
        page[pages[known:], :, rows[known:]] = right[known:]


def halves(prefill, dp_rank=0):
    """The kv_transfer_params of one request, for prefill and for decode."""
    url = f"http://127.0.0.1:{prefill.port}"
    with open_url(url + "/query") as answer:
        engine_id = json.load(answer)[str(dp_rank)]["engine_id"]
    both = {"transfer_id": next(_names)}
    where = {"remote_bootstrap_addr": url, "remote_engine_id": engine_id}
    return both | {"do_remote_decode": True}, both | where | {"do_remote_prefill": True}


def run(*engines, to=None):
    """Steps the engines until a condition holds, or else until they are idle and hold no block."""

    def step():
        for engine in engines:
            engine.step()
        return to() if to else all(engine.is_idle() for engine in engines)

    until(step, "the engines", patience=50, pause=0.001)
    for engine in engines:
        assert engine.wrong == []
        assert to or engine.used_blocks() == 0


def prompt(seed, length):
    return np.random.default_rng(seed).integers(10, 1000, length).tolist()


cpu_kernels.install()
spinlane.vllm.register()
