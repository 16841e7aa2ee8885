"""LMCache's and checkpoint-engine's own Mooncake code, between this process and a forked one."""

import multiprocessing
import os
import time
from types import SimpleNamespace

import torch
from checkpoint_engine import p2p_store
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.transfer_channel import initialize_transfer_channel_context
from lmcache.v1.distributed.transfer_channel.impl import mooncake_te_impl  # noqa: F401
from mooncake.engine import TransferEngine

CHUNK, CHUNKS = 1 << 16, 64

# It looks for the address that leads to the internet.
p2p_store.get_ip = lambda: "127.0.0.1"


def filled(seed, length):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, [length], dtype=torch.uint8, generator=generator)


def start(cache, port):
    memory = L1MemoryDesc(cache.data_ptr(), cache.nbytes, 4096)
    channel = initialize_transfer_channel_context(
        "mooncake_te", memory, f"0.0.0.0:{port}", f"127.0.0.1:{port}"
    )
    # Its own DeviceManager needs a GPU. This is what that gives on a host with a ConnectX.
    devices = SimpleNamespace(
        device_module=SimpleNamespace(device_count=lambda: 1),
        rdma_device=lambda _: "mlx5_0",
        transfer_engine_protocol="rdma",
    )
    return channel, p2p_store.P2PStore(devices)


def owner(pipe):
    cache = filled(0, CHUNK * CHUNKS)
    _channel, store = start(cache, 7601)
    while version := pipe.recv():
        if store.named_tensors:
            assert store.unregister_named_tensors(list(store.named_tensors)) == 3
        weights = {f"bucket{n}": filled(version + n, 1 << 20) for n in range(3)}
        store.register_named_tensors(weights)
        pipe.send((store.addr, [tensor.data_ptr() for tensor in weights.values()]))
    os._exit(0)


def main():
    os.environ["RANK"] = "0"
    torch.set_num_threads(1)
    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=owner, args=[far_end], daemon=True).start()
    far_end.close()
    cache, bucket = (torch.zeros(size, dtype=torch.uint8) for size in (CHUNK * CHUNKS, 3 << 20))
    channel, store = start(cache, 7602)

    store.register_named_tensors({"bucket": bucket})
    for version in 10, 20:
        pipe.send(version)
        address, theirs = pipe.recv()
        ours = [bucket.data_ptr() + (n << 20) for n in range(3)]
        store.batch_transfer_sync_read(address, ours, theirs, [1 << 20] * 3)
        assert torch.equal(bucket, torch.cat([filled(version + n, 1 << 20) for n in range(3)]))

    client = channel.get_transfer_channel_client("127.0.0.1:7601")
    chunks = channel.get_transfer_channel_address([(n * CHUNK, CHUNK) for n in range(CHUNKS)])
    for task in [client.submit_read(chunks[n::4], chunks[::-1][n::4]) for n in range(4)]:
        while not (result := client.query_read_status(task)).finished:
            time.sleep(0.001)
        assert result.succeeded_mask == [True] * (CHUNKS // 4)
    assert torch.equal(cache.view(CHUNKS, -1).flip(0).flatten(), filled(0, CHUNK * CHUNKS))
    channel.close()
    pipe.send(None)
    print("passed on", TransferEngine.__module__, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
