"""SGLang's own caches and KV managers, many ranks in one process, with no model or scheduler."""

import functools
import itertools
import json
import socket
import time
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll, StateType
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.mem_cache import memory_pool
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

PATIENCE_S = 60
LAYERS, HEADS, PAGES = 4, 4, 16
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 12,
    "num_key_value_heads": HEADS,
    "hidden_size": 96,
    "intermediate_size": 96,
    "vocab_size": 96,
}
rooms = itertools.count(1)


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


def kv_class(name):
    return utils.get_kv_class(utils.TransferBackend.MOONCAKE, utils.KVClassType(name))


class Rank:
    """`kv` has the cache's tensors, `state` those of its state, and `aux` the metadata's."""

    def __init__(self, arguments, kind, number, pipeline):
        get_parallel().clear_stamp()
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=number, gpu_id=0))
        parallel, page = get_parallel(), arguments.page_size
        self.tp, self.pp, tp_size = parallel.tp_rank, parallel.pp_rank, parallel.tp_size
        count = LAYERS // parallel.pp_size
        self.layers = range(self.pp * count, (self.pp + 1) * count)
        self.heads = max(1, HEADS // tp_size)
        common = {"size": (PAGES - 1) * page, "page_size": page, "dtype": torch.float32}
        common |= {"layer_num": count, "device": "cpu", "enable_memory_saver": False}
        mha = functools.partial(
            memory_pool.MHATokenToKVPool, head_num=self.heads, head_dim=8, enable_alt_stream=False
        )
        if kind == "mla":
            pool = memory_pool.MLATokenToKVPool(kv_lora_rank=16, qk_rope_head_dim=4, **common)
            self.kv = list(pool.kv_buffer)
        else:
            pool = mha(**common)
            self.kv = [*pool.k_buffer, *pool.v_buffer]
        self.metadata = utils.MetadataBuffers(4, 8, torch.float32, 0)
        self.aux = [self.metadata.output_ids, self.metadata.output_hidden_states]

        cache = KVArgs()
        cache.engine_rank, cache.pp_rank, cache.system_dp_rank = self.tp, self.pp, 0
        cache.prefill_start_layer = cache.prefill_swa_start_layer = self.layers.start
        cache.prefill_end_layer, cache.hidden_kv_layers = self.layers.stop, LAYERS
        cache.kv_cache_dtype_str, cache.page_size, cache.kv_layer_ids = "auto", page, []
        cache.kv_head_num, cache.total_kv_head_num = self.heads, HEADS
        cache.ib_device, cache.gpu_id, cache.mla_compression_ratios = None, 0, None
        cache.kv_data_ptrs, cache.kv_data_lens, cache.kv_item_lens = pool.get_contiguous_buf_infos()
        cache.aux_data_ptrs, cache.aux_data_lens, cache.aux_item_lens = (
            self.metadata.get_buf_infos()
        )
        for field in KVArgs.__annotations__:
            if field.startswith("state_"):
                setattr(cache, field, [])
        self.state = []
        if kind == "sliding":
            window = mha(**common)
            self.state, cache.swa_kv_cache_layout = [*window.k_buffer, *window.v_buffer], "nhd"
            utils.append_state_component(cache, StateType.SWA, *window.get_contiguous_buf_infos())
        if kind == "recurrent":
            self._add_recurrent_state(cache, tp_size)
        cache.state_window_tails = [None] * len(cache.state_types)

        mode = DisaggregationMode(arguments.disaggregation_mode)
        with parallel.override(pp_group=pipeline[self.tp]):
            self.manager = kv_class("manager")(cache, mode, arguments, kind == "mla")

    def _add_recurrent_state(self, cache, tp_size):
        shape = Mamba2StateShape.create(
            tp_world_size=tp_size,
            intermediate_size=16,
            n_groups=4,
            num_heads=4,
            head_dim=4,
            state_size=2,
            conv_kernel=4,
        )
        pool = memory_pool.MambaPool(
            size=PAGES - 1,
            spec_state_size=0,
            cache_params=Mamba2CacheParams(shape=shape, layers=list(self.layers)),
            mamba_layer_ids=list(self.layers),
            device="cpu",
        )
        self.state = [*pool.mamba_cache.conv[0], *pool.mamba_cache.temporal]
        utils.append_state_component(
            cache,
            StateType.MAMBA,
            *pool.get_contiguous_buf_infos(),
            pool.get_state_dim_per_tensor(),
            layer_ids=[*self.layers] * 2,
        )


class Stages:
    """The process group of a pipeline, whose stages are made in order."""

    def __init__(self, size):
        self.world_size, self.value = size, None

    def broadcast_object(self, value, src):
        self.value = value or self.value
        return self.value


class Server:
    def __init__(self, folder, mode, kind="mha", tp=1, pp=1, port=None, config=None, **settings):
        folder = folder / f"model{next(rooms)}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(MODEL | (config or {})))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = port or free.getsockname()[1]
        arguments = ServerArgs(
            model_path=str(folder),
            device="cpu",
            host="127.0.0.1",
            attention_backend="torch_native",
            disable_radix_cache=True,
            disaggregation_mode=mode,
            disaggregation_bootstrap_port=self.port,
            tp_size=tp,
            pp_size=pp,
            **{"page_size": 2, "dtype": "float32"} | settings,
        )
        self.bootstrap = None
        if mode == "prefill":
            self.bootstrap = kv_class("bootstrap_server")("127.0.0.1", self.port)
            until(lambda: socket.socket().connect_ex(("127.0.0.1", self.port)) == 0)
        pipeline = [Stages(pp) for _ in range(tp)]
        self.ranks = [Rank(arguments, kind, number, pipeline) for number in range(tp * pp)]

    def close(self):
        ranks, self.ranks = self.ranks, []
        for rank in ranks:
            rank.manager._stopped = True
        for rank in ranks:
            rank.manager.teardown()
        if self.bootstrap and ranks:
            self.bootstrap.close()


def request(prefill, decode, is_complete=False):
    """Both halves of a request, as the schedulers make them, up to decode's allocation."""
    room, address = next(rooms), f"127.0.0.1:{prefill.port}"
    senders = [kv_class("sender")(rank.manager, address, room) for rank in prefill.ranks]
    receivers = [kv_class("receiver")(rank.manager, address, room) for rank in decode.ranks]
    for receiver in receivers:
        if receiver.kv_mgr.try_ensure_parallel_info(address):
            receiver.init(0)
    for sender in senders if is_complete else []:
        sender.mark_prefill_complete()
    until(lambda: all(receiver.poll() != KVPoll.Bootstrapping for receiver in receivers))
    return SimpleNamespace(room=room, senders=senders, receivers=receivers)


def ask(halves, pages, state=None):
    """Decode says where it wants the pages, and its metadata in row 2."""
    for receiver in halves.receivers:
        receiver.send_metadata(np.array(pages, np.int32), 2, state and [state])
    until(lambda: all(sender.poll() == KVPoll.WaitingForInput for sender in halves.senders))


def send(halves, pages, state=None):
    """Prefill sends these pages in two chunks, and row 1 of its metadata."""
    for sender in halves.senders:
        sender.init(len(pages), 1)
        sender.send(np.array(pages[:1], np.int32))
        sender.send(np.array(pages[1:], np.int32), state and [state])


def outcome(half):
    until(lambda: half.poll() in (KVPoll.Success, KVPoll.Failed))
    return half.poll()
