#!/usr/bin/env python3
"""Times spinlane.weights beside a flat transfer of the same bytes, and torch.distributed.broadcast.

A trainer and its servers are processes of this host. Each has a model's tensors in bfloat16, every
one allocated for itself, and one flat tensor of their total size. The ways take turns. A time runs
from a barrier until the last process has finished, and each way's first turns are verified.

    unshare -n sh -c 'ip link set lo up && python benches/weight_update.py --transport tcp'
    ... --device cuda --model llama-3.1-8b      # 30 GiB for each process

The flat transfer is registered and granted beforehand, and is the faster of a write and a read.
The broadcast takes a call for each tensor, by NCCL if each process has a GPU, and else by Gloo.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import spinlane
from spinlane import weights

# Layers, width, the width of keys and of the MLP, vocabulary, and whether the output layer is tied.
MODELS = {
    # As many tensors as the largest, to show what a call costs apart from its bytes.
    "tiny": (32, 8, 8, 8, 8, False),
    "smollm2-135m": (30, 576, 192, 1536, 49152, True),
    "llama-3.2-1b": (16, 2048, 512, 8192, 128256, True),
    "llama-3.1-8b": (32, 4096, 1024, 14336, 128256, False),
}
# From the third on, spinlane.weights has its tensors registered.
FIRST_TURNS = 3

Ways = dict[str, Callable[[], object]]


def shapes(model: str) -> dict[str, tuple[int, ...]]:
    layers, width, keys, mlp, vocabulary, is_tied = MODELS[model]
    layer = {
        "self_attn.q_proj": (width, width), "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
    }  # fmt: skip
    found = {f"model.layers.{n}.{name}": s for n in range(layers) for name, s in layer.items()}
    found |= {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    found |= {} if is_tied else {"lm_head": (vocabulary, width)}
    return {f"{name}.weight": shape for name, shape in found.items()}


def everyones(value: object) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def trainer(state: dict[str, Any], flat: Any, settings: dict[str, Any], kept: list[Any]) -> Ways:
    servers = dist.get_world_size() - 1
    sender = weights.Sender(servers=servers, **settings)
    engine = spinlane.Engine(listen="127.0.0.1:0", **settings)
    everyones((sender.address, engine.address))
    peers, region = [engine.accept(60) for _ in range(servers)], engine.register(flat)
    writes = []
    for peer in peers:
        kept.append(grant := peer.grant(region, "r"))
        peer.send(bytes(grant.descriptor))
        writes.append(
            spinlane.Write(peer.remote(spinlane.Descriptor(peer.receive_bytes())), region)
        )
    return {
        "weights": lambda: sender.send(state, 0).check(),
        "flat write": lambda: engine.scatter(writes).wait(),
        "flat read": lambda: None,
    }


def server(state: dict[str, Any], flat: Any, settings: dict[str, Any], kept: list[Any]) -> Ways:
    addresses = everyones(None)[0]
    receiver, engine = weights.Receiver(addresses[0], **settings), spinlane.Engine(**settings)
    peer, region = engine.connect(addresses[1]), engine.register(flat)
    kept += [engine, grant := peer.grant(region, "w")]
    peer.send(bytes(grant.descriptor))
    remote = peer.remote(spinlane.Descriptor(peer.receive_bytes()))
    return {
        "weights": lambda: receiver.receive(state),
        "flat write": lambda: None,
        "flat read": lambda: remote.read(region).wait(),
    }


def run(rank: int, options: argparse.Namespace, folder: str) -> None:
    ranks, on_gpu = options.servers + 1, options.device == "cuda"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    if on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if on_gpu and torch.cuda.device_count() >= ranks else "gloo"
    group, like = (
        dist.new_group(backend=backend),
        {"dtype": torch.bfloat16, "device": options.device},
    )
    state = {name: torch.zeros(shape, **like) for name, shape in shapes(options.model).items()}
    flat = torch.zeros(sum(tensor.numel() for tensor in state.values()), **like)
    kept: list[Any] = []
    ways = (server if rank else trainer)(state, flat, {"transport": options.transport}, kept)
    ways["broadcast"] = lambda: [dist.broadcast(tensor, 0, group) for tensor in state.values()]

    def timed(way: str, check: int | None) -> float:
        pieces = flat.split(1 << 26) if "flat" in way else list(state.values())
        pieces = [piece.view(torch.int16) for piece in pieces]
        marks = [(check or 0) + number for number in range(len(pieces))]
        for piece, mark in zip(pieces, marks, strict=True) if check else ():
            piece.fill_(0 if rank else mark)
        if on_gpu:
            torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        ways[way]()
        if on_gpu:
            torch.cuda.synchronize()
        seconds: float = max(everyones(time.perf_counter() - start))
        if check and any(p.min() != m or p.max() != m for p, m in zip(pieces, marks, strict=True)):
            raise RuntimeError(f"{way} has delivered wrong bytes")
        return seconds

    times: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(FIRST_TURNS + options.runs):
        for way, seconds in times.items():
            if way != "broadcast" or turn <= options.broadcast_runs:
                seconds.append(timed(way, turn + 1 if turn < FIRST_TURNS else None))
    if rank == 0:
        later = {
            way: each[1 if way == "broadcast" else FIRST_TURNS :] for way, each in times.items()
        }
        medians = {way: statistics.median(each) for way, each in later.items() if each}
        flats = later[min("flat write", "flat read", key=medians.__getitem__)]
        ratios = [other / ours for other, ours in zip(flats, later["weights"], strict=True)]
        figures = vars(options) | {"tensors": len(state), "bytes": flat.nbytes, "backend": backend}
        moved = flat.nbytes * options.servers / 1e9
        figures["GB/s"] = {way: round(moved / seconds, 2) for way, seconds in medians.items()}
        figures["ms"] = {way: round(seconds * 1e3, 2) for way, seconds in medians.items()}
        figures["first call, GB/s"] = round(moved / times["weights"][0], 2)
        figures["of flat"] = {
            f.__name__: round(f(ratios), 3) for f in (statistics.median, min, max)
        }
        print(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="smollm2-135m")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--transport", choices=["shm", "tcp", "verbs"], default="shm")
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--broadcast-runs", type=int, default=3)
    options = parser.parse_args()
    if min(options.servers, options.runs) < 1:
        parser.error("--servers and --runs must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options, folder), options.servers + 1)


if __name__ == "__main__":
    main()
