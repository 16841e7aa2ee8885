"""Rank 0 trains a model, and after each step writes its weights straight into every other rank's.

torchrun starts the processes, and its store carries the address.

    torchrun --nproc-per-node 3 examples/weight_update.py

Across hosts, give --host an address of rank 0 and every rank the same SPINLANE_SECRET.
"""

import argparse
import hashlib
import json
import os
import sys

import torch
import torch.distributed

import spinlane

# Signals: the trainer counts workers that are ready for new weights, and a worker counts updates.
READY, ARRIVED = 0, 1
TIMEOUT_S = 120


def make_model(seed: int, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)]
    return torch.nn.Sequential(*layers).to(device, torch.bfloat16)


def digest(model: torch.nn.Module) -> bytes:
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return hashlib.sha256(weights.view(torch.uint8).cpu().numpy()).digest()


def train(
    options: argparse.Namespace, store: torch.distributed.Store, workers: int, device: torch.device
) -> bool:
    model = make_model(0, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with spinlane.Engine(listen=f"{options.host}:0", transport=options.transport) as engine:
        weights = engine.register(list(model.parameters()))
        store.set("spinlane/trainer", engine.address)
        peers = [engine.accept(TIMEOUT_S) for _ in range(workers)]
        remotes = [
            peer.remote(spinlane.Descriptor(peer.receive_bytes(TIMEOUT_S))) for peer in peers
        ]
        writes = [spinlane.Write(remote, weights, signal=ARRIVED) for remote in remotes]

        verified = True
        for step in range(1, options.steps + 1):
            batch = torch.randn(16, 256, device=device, dtype=torch.bfloat16)
            optimizer.zero_grad()
            (model(batch) - batch).square().sum(dim=1).mean().backward()
            optimizer.step()
            engine.expect_signal(READY, step * workers).wait(TIMEOUT_S)
            # On a GPU the writes start once the optimizer's kernels have run.
            nbytes = engine.scatter(writes).wait().nbytes
            same = [peer.receive_bytes(TIMEOUT_S) for peer in peers].count(digest(model))
            print(f"step {step}: {nbytes} bytes, {same} of {workers} workers hold the new weights")
            verified &= same == workers
        transports = sorted({peer.transport for peer in peers})
    print(json.dumps({"transports": transports, "workers": workers, "verified": verified}))
    return verified


def work(
    options: argparse.Namespace, store: torch.distributed.Store, rank: int, device: torch.device
) -> None:
    model = make_model(rank, device)
    with spinlane.Engine(transport=options.transport) as engine:
        trainer = engine.connect(store.get("spinlane/trainer").decode(), TIMEOUT_S)
        # Dropping a region or a grant would revoke it.
        weights = engine.register(list(model.parameters()))
        grant = trainer.grant(weights, "w")
        trainer.send(bytes(grant.descriptor))
        for step in range(1, options.steps + 1):
            # The trainer may write once the GPU has finished with the old weights.
            idle = spinlane.Event(torch.cuda.current_stream()) if device.type == "cuda" else None
            trainer.raise_signal(READY, after=idle)
            engine.expect_signal(ARRIVED, step).wait(TIMEOUT_S)
            trainer.send(digest(model)).wait()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--transport", choices=["auto", "shm", "tcp", "verbs"])
    parser.add_argument("--host", default="127.0.0.1", help="where rank 0 listens")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        parser.error("start it with torchrun, and at least two processes")

    store, rank, ranks = next(torch.distributed.rendezvous("env://"))
    device = torch.device(options.device)
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if rank == 0:
        return 0 if train(options, store, ranks - 1, device) else 1
    work(options, store, rank, device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
