"""Moves CUDA tensors between two processes, under whichever allocator the environment picks."""

import json
import multiprocessing

import torch

import spinlane
from spinlane.mooncake import TransferEngine

# The first shares a block with others, and the second spans several mappings of a segment.
SIZES = [5000, 70 << 20]


def pattern(size, seed):
    tensor = torch.randint(256, (size,), generator=torch.Generator().manual_seed(seed))
    return tensor.to("cuda", torch.uint8)


def mooncake(tensor):
    torch.cuda.synchronize()
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(tensor.data_ptr(), tensor.nbytes) == 0
    return engine


def target(pipe):
    with spinlane.Engine(listen="127.0.0.1:0") as engine:
        pipe.send(engine.address)
        peer = engine.accept()
        # Each size twice, so that the second tensor reuses the address of the first.
        for seed, size in enumerate(SIZES * 2):
            tensor = torch.zeros(size, dtype=torch.uint8, device="cuda")
            with engine.register(tensor) as region, peer.grant(region, "w") as grant:
                pipe.send(grant.descriptor)
                engine.expect_signal(0, seed + 1).wait(60)
                assert torch.equal(tensor, pattern(size, seed))
                pipe.recv()
            del tensor
    tensor = pattern(SIZES[0], 0)
    engine = mooncake(tensor)
    pipe.send((f"127.0.0.1:{engine.get_rpc_port()}", tensor.data_ptr()))
    pipe.recv()
    assert torch.equal(tensor, pattern(SIZES[0], 9))


def main():
    pipe, far_end = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=target, args=(far_end,), daemon=True)
    other.start()
    far_end.close()
    paths = set()
    with spinlane.Engine() as engine:
        peer = engine.connect(pipe.recv())
        for seed, size in enumerate(SIZES * 2):
            with engine.register(pattern(size, seed)) as region:
                paths.add(peer.remote(pipe.recv()).write(region, signal=0).wait().path)
                pipe.send(None)
            torch.cuda.empty_cache()
    tensor, (name, address) = pattern(SIZES[0], 9), pipe.recv()
    status = mooncake(tensor).transfer_sync_write(name, tensor.data_ptr(), address, tensor.nbytes)
    pipe.send(None)
    other.join()
    assert other.exitcode == 0
    print(json.dumps({"paths": sorted(paths), "mooncake": status}))


if __name__ == "__main__":
    main()
