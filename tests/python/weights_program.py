"""The other processes of test_weights.py: `python weights_program.py ROLE ARGUMENT...`."""

import os
import signal
import sys

import torch

from spinlane import weights


def server(address, name, fate):
    """It meets its fate with half of a version in place."""

    def rest(tensors):
        if fate != "lives":
            os.kill(os.getpid(), getattr(signal, fate))
        list(tensors)

    state = {"first": torch.zeros(1 << 18)}
    with weights.Receiver(address, name=name) as receiver:
        while True:
            version = receiver.receive(state, rest=rest)
            print(version, state["first"].unique().tolist(), flush=True)


def trainer(address, device="cpu"):
    """Each version's elements are its number. On a GPU they are written late."""
    state = {name: torch.zeros(1 << 18, device=device) for name in ("first", "second")}
    with weights.Sender(address) as sender:
        print(sender.address, flush=True)
        for version in range(1, 1000):
            if device == "cuda":
                torch.cuda._sleep(50_000_000)
            for tensor in state.values():
                tensor.fill_(version)
            sender.send(state, version)


if __name__ == "__main__":
    {"server": server, "trainer": trainer}[sys.argv[1]](*sys.argv[2:])
