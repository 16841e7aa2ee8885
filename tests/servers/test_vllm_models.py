"""Tiny random-weight models in released vLLM servers: other kinds of cache, and more ranks."""

import itertools

import pytest
from processes import until
from vllm_servers import Proxy, Server, running, story, tiny_model

PROMPTS = [story(seed, sentences) for seed, sentences in enumerate((1, 7, 18, 40))]
SMALL = "--kv-cache-memory-bytes=50000000"


def assert_equal_tokens(single, prefills, decodes):
    for number, (prefill, decode) in enumerate(itertools.product(prefills, decodes)):
        # The second of each finds its prefix cached on both sides.
        prompts = [f"{number} {prompt}{end}" for prompt in PROMPTS for end in ("", " And then")]
        expected = [single.complete(prompt) for prompt in prompts]
        assert len(set(map(tuple, expected))) == len(prompts)
        moved, proxy = decode.metric("spinlane_bytes_total"), Proxy(prefill, decode)
        assert [proxy.complete(prompt) for prompt in prompts] == expected
        until(lambda d=decode, m=moved: d.metric("spinlane_bytes_total") > m, "the counts", 50)
    for server in (*prefills, *decodes):
        server.wait_until_free()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("deepseek_v2", ["--block-size=16"]), ("gemma2", []), ("lfm2", [])],
    ids=["mla", "sliding-window", "recurrent"],
)
def test_tokens_equal_a_single_servers(tmp_path, kind, options):
    model, roles = tiny_model(tmp_path, kind), ("single", "prefill", "decode")
    servers = [Server(tmp_path, role, SMALL, *options, model=model) for role in roles]
    with running(*servers) as (single, prefill, decode):
        assert_equal_tokens(single, [prefill], [decode])


def test_two_prefill_and_two_decode_servers_of_unequal_parallelism(tmp_path):
    model = tiny_model(tmp_path, "llama")
    ranks = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    servers = [
        Server(tmp_path, role, SMALL, *options, model=model, env=ranks if options else None)
        for role, *options in (
            ["single"],
            ["prefill", "--tensor-parallel-size=2"],
            ["prefill", "--pipeline-parallel-size=2"],
            ["decode"],
            ["decode", "--tensor-parallel-size=2"],
        )
    ]
    with running(*servers):
        assert_equal_tokens(servers[0], servers[1:3], servers[3:])
