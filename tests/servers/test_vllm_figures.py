"""The runs behind the figures of docs/serving.md. They print times, and assert none."""

import json
import os
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import until
from vllm_servers import Proxy, Server, background, running, story, tiny_model

pytestmark = pytest.mark.figures
NO_PREFIXES = "--no-enable-prefix-caching"
TCP = {"mooncake_protocol": "tcp"}


def show(what, seconds):
    low, middle, high = (1e3 * pick(seconds) for pick in (min, statistics.median, max))
    load = os.getloadavg()[0]
    print(f"\n{what}: median {middle:.0f} ms, {low:.0f} to {high:.0f}; load average {load:.1f}")


@pytest.mark.parametrize("extra", [{}, TCP], ids=["shm", "tcp"])
def test_time_until_blocks_are_free(tmp_path, extra):
    model, seconds = tiny_model(tmp_path, "llama"), []
    servers = [
        Server(tmp_path, r, NO_PREFIXES, model=model, extra=extra) for r in ("prefill", "decode")
    ]
    with running(*servers) as (prefill, decode):
        pair = Proxy(prefill, decode)
        for _ in range(20):
            client = pair.freeze_in(story(0, 30), "write")
            start = time.monotonic()
            client.close()
            until(lambda: not decode.holds_blocks(), "the blocks", pause=0.002)
            seconds.append(time.monotonic() - start)
            prefill.thaw()
            prefill.wait_until_free()
        assert decode.transfers("aborted") == 20
        revoking = decode.metric("spinlane_revocation_seconds_sum") / 20
    show("from the hang-up until /metrics shows the blocks free, with prefill frozen", seconds)
    print(f"of which the revocation, on average: {revoking * 1e3:.2f} ms")


def test_time_to_first_token(tmp_path):
    kinds = {
        "spinlane, shared memory": {},
        "spinlane, TCP": {"extra": TCP},
        "Mooncake, TCP": {"extra": TCP, "connector": "MooncakeConnector"},
    }
    servers = [
        Server(tmp_path, role, NO_PREFIXES, **options)
        for options in kinds.values()
        for role in ("prefill", "decode")
    ]
    with running(*servers):
        proxies = dict(zip(kinds, map(Proxy, servers[::2], servers[1::2]), strict=True))
        for sentences in (14, 110):
            seconds = {
                (kind, way): []
                for way in ("both halves at once", "after prefill")
                for kind in kinds
            }
            for turn in range(6):
                text, tokens = story(turn, sentences), set()
                for kind, way in seconds:
                    proxy = proxies[kind]
                    to_prefill, to_decode = proxy.halves()
                    first = background.submit(proxy.prefill.complete, text, 1, to_prefill)
                    if way == "after prefill":
                        first.result()
                    start = time.monotonic()
                    tokens.update(proxy.decode.complete(text, 1, to_decode))
                    seconds[kind, way].append(time.monotonic() - start)
                    tokens.update(first.result())
                assert len(tokens) == 1
            for (kind, way), times in seconds.items():
                show(f"{sentences} sentences, {way}, {kind}", times[1:])


def test_soak(tmp_path):
    """A cache of 96 blocks, so that an aborted request's blocks are soon another's."""
    model = tiny_model(tmp_path, "llama")
    options = NO_PREFIXES, "--num-gpu-blocks-override=96", "--max-num-batched-tokens=128"
    servers = [Server(tmp_path, r, *options, model=model) for r in ("single", "prefill", "decode")]
    with running(*servers) as (single, prefill, decode):
        prompts = [story(seed, 1 + seed) for seed in range(40)]
        expected = {text: single.complete(text, 6) for text in prompts}
        single.kill()
        proxy, outcomes, troubles = Proxy(prefill, decode), Counter(), Counter()

        def request(seed):
            pick = random.Random(seed)
            text, halves = pick.choice(prompts), proxy.halves()
            fate = pick.choice(["abort decode", "abort prefill", "no prefill half", *["whole"] * 7])
            try:
                second = decode.begin(text, 6, halves[1])
                first = None if fate == "no prefill half" else prefill.begin(text, 1, halves[0])
                if fate != "whole":
                    time.sleep(pick.uniform(0, 0.3))
                    (first if fate == "abort prefill" else second).close()
                if fate == "abort prefill":
                    # vLLM may drop it before its scheduler has seen it. A proxy would give up too.
                    second.sock.settimeout(3)
                if fate in ("whole", "abort decode"):
                    first.getresponse().read()
                if fate in ("abort decode", "no prefill half"):
                    return "aborted"
                if (answer := second.getresponse()).status != 200:
                    return "failed"
                right = json.load(answer)["choices"][0]["token_ids"] == expected[text]
                return "right" if right else "WRONG"
            except OSError:
                return "cut off"

        def trouble(batch, pick):
            server = pick.choice([prefill, decode])
            time.sleep(pick.uniform(0, 0.5))
            if batch % 16 == 12:
                server = decode if batch == 28 else prefill
                server.kill()
                troubles["restarts"] += 1
                server.start()
                server.wait()
            else:
                server.freeze()
                time.sleep(12 if batch % 16 == 4 else pick.uniform(0, 1))
                server.thaw()
                troubles["pauses"] += 1

        pick = random.Random(0)
        with ThreadPoolExecutor(6) as clients:
            for batch in range(50):
                answers = clients.map(request, range(20 * batch, 20 * batch + 20))
                trouble(batch, pick)
                outcomes.update(answers)
        print(f"\n{dict(outcomes)}, {dict(troubles)}; load average {os.getloadavg()[0]:.1f}")
        assert outcomes["WRONG"] == 0
        assert outcomes["right"] > 500
        until(lambda: not prefill.holds_blocks() and not decode.holds_blocks(), "the blocks", 90)
        assert [proxy.complete(text, 6) for text in prompts] == list(expected.values())
