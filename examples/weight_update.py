"""Rank 0 trains a model, and after each step sends its weights straight into every other rank's.

torchrun starts the processes, and its store carries the address.

    torchrun --nproc-per-node 3 examples/weight_update.py

Across hosts, give --host an address of rank 0 and every rank the same SPINLANE_SECRET.
"""

import argparse
import json
import os
import sys

import torch
import torch.distributed

from spinlane import weights


def make_model(seed: int, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)]
    return torch.nn.Sequential(*layers).to(device, torch.bfloat16)


def answer(model: torch.nn.Module, device: torch.device) -> bytes:
    return str(model(torch.ones(256, device=device, dtype=torch.bfloat16)).tolist()).encode()


def train(
    options: argparse.Namespace, store: torch.distributed.Store, workers: int, device: torch.device
) -> bool:
    model = make_model(0, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    verified = True
    with weights.Sender(
        f"{options.host}:0", servers=workers, transport=options.transport
    ) as sender:
        store.set("trainer", sender.address)
        for step in range(1, options.steps + 1):
            batch = torch.randn(16, 256, device=device, dtype=torch.bfloat16)
            optimizer.zero_grad()
            (model(batch) - batch).square().sum(dim=1).mean().backward()
            optimizer.step()

            report = sender.send(model.state_dict(), step)

            answers = [store.get(f"{name} at step {step}") for name in report.served]
            same = answers.count(answer(model, device))
            print(f"step {step}: {same} of {workers} workers answer as the trainer does")
            verified &= same == workers
    print(json.dumps({"workers": workers, "verified": verified}))
    return verified


def work(
    options: argparse.Namespace, store: torch.distributed.Store, rank: int, device: torch.device
) -> None:
    model, name = make_model(rank, device), f"worker {rank}"
    with weights.Receiver(store.get("trainer"), name=name, transport=options.transport) as receiver:
        while receiver.version != options.steps:
            step = receiver.receive(model.state_dict())
            store.set(f"{name} at step {step}", answer(model, device))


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
