"""A trainer updates released vLLM servers, through vLLM's own API for that."""

import functools
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from processes import Process, free_port, open_url
from safetensors.torch import load_file, save_file
from vllm_servers import ENV, Server, running, story, tiny_model

import spinlane

PROMPTS = [story(seed, 3) for seed in range(3)]
OPTIONS = [
    "--kv-cache-memory-bytes=50000000",
    "--no-enable-prefix-caching",
    '--weight-transfer-config={"backend": "spinlane"}',
]
DEV = {"VLLM_SERVER_DEV_MODE": "1"}


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def retrained(folder, seed):
    """Every weight differs. Each is exact in bfloat16."""
    torch.manual_seed(seed)
    model = load(folder)
    for weight in model.parameters():
        weight.data = (
            (weight.data + torch.randn_like(weight) * weight.abs().mean()).bfloat16().float()
        )
    return model


def tokens(model, folder):
    from transformers import AutoTokenizer

    tokenizer, found = AutoTokenizer.from_pretrained(folder), []
    for prompt in PROMPTS:
        ids = tokenizer(prompt).input_ids
        for _ in range(8):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        found.append(ids[-8:])
    return found


def connect(servers, source, rank=0, **options):
    from vllm.distributed import weight_transfer as api

    from spinlane.vllm.trainer import SpinlaneTrainerInitInfo

    info = SpinlaneTrainerInitInfo(
        rank=rank, settings={"secret": ENV["SPINLANE_SECRET"]}, **options
    )
    clients = [api.HTTPVLLMWeightSyncClient(getattr(each, "url", each)) for each in servers]
    return api.WeightTransferTrainerFactory.trainer_init(info, client=clients, source=source)


def computed(tensors):
    """A source that gives each tensor in one buffer, which it then reuses."""
    from vllm.distributed.weight_transfer import ParamMeta, WeightSource

    class Source(WeightSource):
        @functools.cached_property
        def metadata(self):
            return [ParamMeta(name, t.dtype, t.shape) for name, t in tensors.items()]

        def iter_full(self):
            buffer = torch.empty(max(t.nbytes for t in tensors.values()), dtype=torch.uint8)
            for name, t in tensors.items():
                yield name, buffer[: t.nbytes].view(t.dtype).view(t.shape).copy_(t)

    return Source()


def answers(server):
    return [server.complete(prompt) for prompt in PROMPTS]


def version(server):
    with open_url(server.url + "/weight_info") as answer:
        return json.load(answer)["weight_version"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def servers(tmp_path_factory, folder):
    """Two ranks that are filled in place, and one that reloads layer by layer."""
    logs = tmp_path_factory.mktemp("servers")
    server = functools.partial(Server, logs, "single", *OPTIONS, model=folder)
    with running(
        server("--tensor-parallel-size=2", env=DEV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}),
        server(env=DEV | {"VLLM_RELOAD_MODE": "layerwise"}),
    ) as servers:
        yield servers


def test_servers_give_the_tokens_of_each_version_of_a_module(servers, folder):
    from vllm.distributed.weight_transfer import ModuleSource

    model, seen = load(folder), [answers(servers[0])]
    engine = connect(servers, ModuleSource(model))
    for step in range(1, 4):
        model.load_state_dict(retrained(folder, step).state_dict())
        engine.send_weights(f"step {step}")
        expected = tokens(model, folder)
        assert expected not in seen
        seen.append(expected)
        assert [(answers(s), version(s)) for s in servers] == [(expected, f"step {step}")] * 2
    engine.shutdown()
    assert ["reads every tensor whole" in server.log() for server in servers] == [False, True]


def test_a_source_that_reuses_its_buffer_goes_in_buckets_and_is_cast_by_the_loaders(
    servers, folder
):
    model = retrained(folder, 4)
    tensors = {name: p.detach().bfloat16() for name, p in model.named_parameters()}
    engine = connect(servers, computed(tensors), bucket_bytes=200_000)
    engine.send_weights()
    engine.shutdown()
    assert [answers(server) for server in servers] == [tokens(model, folder)] * 2


def test_each_rank_of_an_fsdp_trainer_sends_its_own_shards(servers, folder, tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    command = [sys.executable, __file__, folder, *(server.url for server in servers)]
    ranks = [
        Process(command, tmp_path / f"rank{rank}", ENV | meeting | {"RANK": str(rank)})
        for rank in range(3)
    ]
    try:
        assert [rank.process.wait(300) for rank in ranks] == [0] * 3, ranks[0].log()
    finally:
        for rank in ranks:
            rank.kill()
    assert [answers(server) for server in servers] == [tokens(retrained(folder, 5), folder)] * 2


def fsdp_rank(folder, *urls):
    from torch.distributed.fsdp import fully_shard
    from vllm.distributed.weight_transfer import ModuleSource

    torch.distributed.init_process_group("gloo")
    model = retrained(Path(folder), 5)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (3,)))
    engine = connect(urls, ModuleSource(model), int(os.environ["RANK"]))
    engine.send_weights()
    engine.shutdown()
    torch.distributed.destroy_process_group()


def test_a_plain_sender_serves_a_safetensors_file(servers, folder, tmp_path):
    from vllm_servers import background

    from spinlane.weights import Sender

    model, url = retrained(folder, 6), servers[0].url
    save_file(dict(model.named_parameters()), tmp_path / "model.safetensors")
    with Sender(servers=2, secret=ENV["SPINLANE_SECRET"]) as sender:
        sending = background.submit(sender.send, tmp_path, 6)
        open_url(
            url + "/init_weight_transfer_engine", {"init_info": {"addresses": [sender.address]}}
        )
        for call in ("start_weight_update", "update_weights", "finish_weight_update"):
            open_url(f"{url}/{call}", {"update_info": {}})
        assert len(sending.result().served) == 2
    assert answers(servers[0]) == tokens(model, folder)


def test_a_wrong_shape_or_name_is_refused_and_a_later_update_succeeds(servers, folder):
    tensors, before = load_file(folder / "model.safetensors"), answers(servers[0])
    too_large = {"model.layers.2.mlp.up_proj.weight": torch.ones(256, 128)}
    with pytest.raises(spinlane.PeerError, match=r"up_proj.weight is \[256, 128\] at the trainer"):
        connect(servers[:1], computed(tensors | too_large))
    assert answers(servers[0]) == before
    engine = connect(servers[:1], computed(tensors | {"model.extra.weight": torch.ones(3)}))
    with pytest.raises(spinlane.PeerError, match=r"server 0 does not hold .* not fit .*extra"):
        engine.send_weights("wrong")
    engine.shutdown()
    assert version(servers[0]) != "wrong"
    engine = connect(servers[:1], computed(tensors))
    engine.send_weights()
    engine.shutdown()
    assert answers(servers[0]) == tokens(load(folder), folder)


def test_a_server_that_dies_fails_only_itself_and_is_updated_once_it_is_back(servers, folder):
    from vllm.distributed.weight_transfer import ModuleSource

    model = retrained(folder, 7)
    engine, expected = connect(servers, ModuleSource(model)), tokens(model, folder)
    servers[1].kill()
    with pytest.raises(spinlane.PeerError, match=r"^server 1 does not hold the new weights"):
        engine.send_weights()
    assert answers(servers[0]) == expected
    servers[1].start()
    servers[1].wait()
    engine.send_weights()
    engine.shutdown()
    assert answers(servers[1]) == expected


if __name__ == "__main__":
    fsdp_rank(*sys.argv[1:])
