"""usage: sglang_program.py DEVICE TRANSPORT TOKENS

The SGLang plugin's data path between two processes, with no SGLang. The caches are allocated as
SGLang does it: a tensor for each layer's keys and for its values, the recurrent state of all layers
in one tensor, and the metadata on the host. It prints its figures as JSON.
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict

import numpy as np
import torch

import spinlane
from spinlane.sglang.grants import Grants, Lease
from spinlane.sglang.memory import Copies, Memory

LAYERS, HEADS, HEAD_DIM, ROUNDS = 28, 4, 128, 5


class Rank:
    def __init__(self, device, tokens, **settings):
        kv = (2 * tokens + 1, HEADS, HEAD_DIM)
        self.kv = [torch.zeros(kv, dtype=torch.bfloat16, device=device) for _ in range(2 * LAYERS)]
        self.rows = [*torch.zeros(LAYERS, 4, 1024, device=device), torch.zeros(4, 16)]
        self.engine, self.figures = spinlane.Engine(**settings), defaultdict(list)
        self.memory = Memory(self.engine)
        self.memory.register((it.data_ptr(), it.nbytes) for it in self.kv + self.rows)
        self.addresses = [it.data_ptr() for it in self.kv + self.rows]

    def fill(self, is_source):
        torch.manual_seed(0)
        for tensor in self.kv + self.rows:
            tensor.uniform_(1, 2) if is_source else tensor.zero_()
        if self.kv[0].is_cuda:
            torch.cuda.synchronize()

    def wrote(self, peer, completion):
        self.figures["paths"].append(completion.path)

    def revoked(self, outcome, seconds):
        self.figures["revocation_seconds"].append(seconds)

    def failed(self, kind, text):
        raise AssertionError(text)


def pages(tokens):
    return [np.random.default_rng(seed).permutation(2 * tokens)[:tokens] + 1 for seed in (1, 2)]


def prefill(address, device, transport, tokens):
    rank = Rank(device, tokens, transport=transport)
    rank.fill(is_source=True)
    peer, (source, target) = rank.engine.connect(address), pages(tokens)
    while request := json.loads(peer.receive_bytes()):
        copies, share = [], request["share"]
        for tensor, there in zip(rank.kv + rank.rows, request["addresses"], strict=True):
            size = tensor[0].nbytes
            ours, theirs, part = (source, target, share) if tensor.dim() == 3 else ([1], [2], 1)
            rows = np.column_stack([ours, theirs, ours]).astype(np.uint64) * size
            rows[:, 2] = size // part
            copies.append((tensor.data_ptr(), there, rows))
        nbytes, began = sum(int(rows[:, 2].sum()) for *_, rows in copies), time.monotonic()
        try:
            Lease(peer, request["offer"], rank.memory, rank).write(Copies.of(copies), 60)
            answer = {"rate": nbytes / (time.monotonic() - began), **rank.figures}
        except (spinlane.RevokedFault, spinlane.DescriptorError):
            answer = None
        peer.send(json.dumps(answer).encode())


def decode(device, transport, tokens):
    rank = Rank(device, tokens, transport=transport, listen="127.0.0.1:0")
    arguments = rank.engine.address, device, transport, tokens
    multiprocessing.get_context("spawn").Process(
        target=prefill, args=arguments, daemon=True
    ).start()
    expected = Rank(device, tokens)
    expected.fill(is_source=True)
    peer, grants = rank.engine.accept(240), Grants(rank.memory, rank)
    (source, target), rates = pages(tokens), defaultdict(list)

    def ask(offer, share=1):
        peer.send(
            json.dumps({"offer": offer, "addresses": rank.addresses, "share": share}).encode()
        )

    # With a share of 2 it is half of the heads, as between unequal tensor parallelism.
    for share in [1, 2] * ROUNDS:
        rank.fill(is_source=False)
        ask(grants.grant(1, peer), share)
        answer = json.loads(peer.receive_bytes())
        grants.wait(1)
        rates[share].append(answer["rate"])
        for ours, theirs in zip(rank.kv, expected.kv, strict=True):
            wanted = torch.zeros_like(ours)
            wanted[target, : HEADS // share] = theirs[source, : HEADS // share]
            assert torch.equal(ours, wanted)
        for ours, theirs in zip(rank.rows, expected.rows, strict=True):
            assert torch.equal(ours[2], theirs[1]) and not ours[[0, 1, 3]].any()

    # Revoked before the write, and then as soon as its first bytes have landed.
    for is_under_way in (False, True):
        rank.fill(is_source=False)
        offer = grants.grant(2, peer)
        if is_under_way:
            ask(offer)
            while not rank.kv[0].any():
                time.sleep(0.0001)
        grants.wait(2)
        rank.fill(is_source=False)
        if not is_under_way:
            ask(offer)
        assert json.loads(peer.receive_bytes()) is None or is_under_way
        assert not any(tensor.any() for tensor in rank.kv + rank.rows)
    peer.send(b"null")
    return {
        "paths": sorted(set(answer["paths"])),
        "regions": len(rank.memory.regions),
        "gb_per_s": [round(statistics.median(rates[share]) / 1e9, 2) for share in (1, 2)],
        "longest_revocation_s": max(rank.figures["revocation_seconds"]),
    }


if __name__ == "__main__":
    print(json.dumps(decode(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
