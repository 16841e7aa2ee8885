"""One process prefills and sends its paged KV cache layer by layer, and another decodes.

Some requests are aborted half way while the prefill process is stalled on them. Their pages go to
the next request at once, and the prefill process, which is never told, then sends the rest. Every
answer is compared with that of a single process.

    pip install torch huggingface_hub safetensors "tokenizers<1"
    python examples/disaggregated_serving.py --transport tcp
    python examples/disaggregated_serving.py --model random --device cuda    # needs only torch
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from paged_gpt2 import PAGE_TOKENS, Cache, Model

import spinlane

SUBJECTS = ["The old lighthouse keeper", "A team of engineers", "My neighbour's cat", "The mayor"]
DEEDS = [
    "walked down to the harbour and",
    "looked at the numbers again, because",
    "was last seen on Tuesday, when",
    "had never been to Paris, but",
    "woke up early that morning to",
]
ABORTED_PROMPT = "Nobody is waiting for the answer to this question about the moon any more, so"
ABORT_EVERY = 3

LAYER_ARRIVED = 0
"""The signal that each layer raises. Requests that overlap would take one number each."""

PREFILL_PAGES, DECODE_PAGES = 96, 320


def send(peer: spinlane.Peer, message: object) -> None:
    peer.send(json.dumps(message).encode()).wait()


class Prefiller:
    def __init__(self, engine: spinlane.Engine, decoder: spinlane.Peer, model: Model) -> None:
        self.decoder, self.model, self.cache = decoder, model, Cache(model, PREFILL_PAGES)
        self.region = engine.register(self.cache.tensor)

    def serve(self) -> None:
        stalled: list[Iterator[None]] = []
        while request := json.loads(self.decoder.receive_bytes()):
            steps = self.prefill(request)
            if request["stall"]:
                next(steps)
                stalled.append(steps)
            else:
                list(itertools.chain(steps, *stalled))
                stalled.clear()

    def prefill(self, request: dict[str, Any]) -> Iterator[None]:
        """Takes a step for each layer, whose pages travel while the next layer is computed."""
        cache, prompt = self.cache, request["prompt"]
        remote = self.decoder.remote(spinlane.Descriptor(request["descriptor"]))
        pages = cache.take(len(prompt))
        plan = spinlane.Plan.pages(
            cache.page_bytes,
            pages,
            request["pages"][: len(pages)],
            layers=self.model.layers,
            layer_strides=(cache.layer_bytes, request["layer_bytes"]),
        )
        layers, writes = self.model.layer_by_layer(cache, pages, prompt, 0), []
        while True:
            try:
                layer = next(layers)
            except StopIteration as end:
                report = {"token": end.value}
                break
            # The write starts once the GPU has filled the pages. The CPU does not wait for that.
            part = plan.layers(layer, layer + 1)
            writes.append(remote.write(self.region, part, signal=LAYER_ARRIVED))
            yield
        report["refused"] = 0
        for write in writes:
            try:
                report["path"] = write.wait().path
            except spinlane.RevokedFault:
                report["refused"] += 1
        cache.give_back(pages)
        send(self.decoder, report)


class Decoder:
    def __init__(self, engine: spinlane.Engine, prefiller: spinlane.Peer, model: Model) -> None:
        self.engine, self.prefiller, self.model = engine, prefiller, model
        self.cache = Cache(model, DECODE_PAGES)
        self.region = engine.register(self.cache.tensor)
        self.aborted = self.refused = self.unreported = 0
        self.path = ""

    def fetch(self, prompt: list[int], room: int, abort: bool = False) -> list[int]:
        """Has the prompt prefilled into pages with room for more tokens, and returns those."""
        pages = self.cache.take(len(prompt) + room)
        arrived = self.engine.signal(LAYER_ARRIVED) + (1 if abort else self.model.layers)
        # Leaving the block revokes the grant. From then on no byte of this request can land.
        with self.prefiller.grant(self.region, "w") as grant:
            request = {
                "prompt": prompt,
                "pages": pages,
                "layer_bytes": self.cache.layer_bytes,
                "descriptor": str(grant.descriptor),
                "stall": abort,
            }
            send(self.prefiller, request)
            layers = self.engine.expect_signal(LAYER_ARRIVED, arrived)
            while not layers.done():
                # A signal names no peer, so the loss of one does not end the wait.
                if fault := self.prefiller.fault:
                    raise fault
                with contextlib.suppress(spinlane.TimedOutError):
                    layers.wait(timeout=1)
            layers.wait()
        return pages

    def abort(self, prompt: list[int]) -> None:
        self.cache.give_back(self.fetch(prompt, 0, abort=True))
        self.aborted += 1
        self.unreported += 1

    def answer(self, prompt: list[int], count: int) -> list[int]:
        pages = self.fetch(prompt, count)
        report = json.loads(self.prefiller.receive_bytes())
        self.path = report["path"]
        # The worst case: decode only after aborted requests have sent all that they ever will.
        for _ in range(self.unreported):
            self.refused += json.loads(self.prefiller.receive_bytes())["refused"]
        self.unreported = 0
        tokens = self.model.generate(self.cache, pages, report["token"], len(prompt), count)
        self.cache.give_back(pages)
        return tokens


def alone(model: Model, prompt: list[int], count: int) -> list[int]:
    cache = Cache(model, (len(prompt) + count) // PAGE_TOKENS + 1)
    pages = cache.take(len(prompt) + count)
    first = model.next_token(cache, pages, prompt, 0)
    return model.generate(cache, pages, first, len(prompt), count)


def load(options: argparse.Namespace) -> Model:
    # Both processes must round alike, and the pollers want cores too.
    torch.set_num_threads(1)
    return Model(options.model, options.device)


def run_prefiller(options: argparse.Namespace, launcher: Connection) -> None:
    model = load(options)
    settings = {"transport": options.transport, "nic": options.peer_nic}
    with spinlane.Engine(listen="127.0.0.1:0", **settings) as engine:
        launcher.send(engine.address)
        Prefiller(engine, engine.accept(), model).serve()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or random")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--transport", choices=["auto", "shm", "tcp", "verbs"])
    parser.add_argument("--nic", help="the NICs of the decode process")
    parser.add_argument("--peer-nic", help="the NICs of the prefill process")
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=12, help="how many to decode for each")
    options = parser.parse_args()
    if options.prompts < 1 or not 1 <= options.tokens <= 900:
        parser.error("--prompts must be at least 1, and --tokens from 1 to 900")

    # A fork is safe here, before CUDA or an engine has started.
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    prefiller = context.Process(target=run_prefiller, args=(options, theirs), daemon=True)
    prefiller.start()
    theirs.close()
    model, equal = load(options), 0
    texts = itertools.cycle(f"{subject} {deed}" for deed in DEEDS for subject in SUBJECTS)
    with spinlane.Engine(transport=options.transport, nic=options.nic) as engine:
        peer = engine.connect(ours.recv())
        decoder = Decoder(engine, peer, model)
        for number, text in enumerate(itertools.islice(texts, options.prompts)):
            if number % ABORT_EVERY == 0:
                decoder.abort(model.encode(ABORTED_PROMPT))
            prompt = model.encode(text)
            tokens = decoder.answer(prompt, options.tokens)
            is_equal = tokens == alone(model, prompt, options.tokens)
            equal += is_equal
            print(
                "equal  " if is_equal else "DIFFERS", text, repr(model.decode(tokens)), flush=True
            )
        send(peer, None)
        prefiller.join()
    summary = {
        "transport": peer.transport,
        "path": decoder.path,
        "prompts": options.prompts,
        "equal": equal,
        "aborted": decoder.aborted,
        "late_writes_refused": decoder.refused,
    }
    print(json.dumps(summary))
    return 0 if equal == options.prompts and prefiller.exitcode == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
