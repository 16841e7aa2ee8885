"""Released vLLM's own NixlConnector over the NIXL back end, and the request after a fault."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import test_vllm
from processes import Namespace, open_url, until
from test_vllm import B_TOKENS, A, B, assert_b_survives_the_thaw
from vllm_servers import Server, across, body, running, story

ENV = {"SPINLANE_TEST_NIXL_FIRST": "1"}
folder, single = test_vllm.folder, test_vllm.single


def server(folder, role, *options, **keywords):
    extra = {"backends": ["SPINLANE"]}
    keywords |= {"launcher": "nixl", "connector": "NixlConnector", "extra": extra, "env": ENV}
    return Server(folder, role, "--no-enable-prefix-caching", *options, **keywords)


def pair_of(single, prefill, decode):
    with running(prefill, decode):
        single.wait()
        yield SimpleNamespace(prefill=prefill, decode=decode, b=single.complete(B, B_TOKENS))


def prefill(pair, prompt):
    """What vLLM's proxy does first. It gives the kv_transfer_params for decode."""
    request = body(prompt, 1, {"do_remote_decode": True, "do_remote_prefill": False})
    with open_url(pair.prefill.url + "/v1/completions", request) as answer:
        return json.load(answer)["kv_transfer_params"]


def complete(pair, prompt, tokens=8):
    return pair.decode.complete(prompt, tokens, prefill(pair, prompt))


def loads(pair):
    return pair.decode.metric("nixl_bytes_transferred_count")


def assert_well(pair):
    """No block is held, and the next request is loaded intact."""
    pair.decode.wait_until_free()
    before = loads(pair)
    # Once it has lost a server twice, vLLM declines its requests for some seconds.
    answers = (complete(pair, B, B_TOKENS) for _ in range(100))
    assert next(answer for answer in answers if answer != 500) == pair.b
    until(lambda: loads(pair) > before, "the load to be counted", 50)
    pair.prefill.wait_until_free()


def start_a_read_from_frozen_prefill(pair):
    assert complete(pair, "Hello", 1) != 500
    params = prefill(pair, A)
    pair.prefill.freeze()
    client = pair.decode.begin(A, 8, params)
    until(pair.decode.holds_blocks, "decode to allocate blocks")
    return client


class TestOnOneHost:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, folder, single):
        yield from pair_of(single, server(folder, "prefill"), server(folder, "decode"))

    @pytest.fixture
    def pair(self, servers):
        yield servers
        servers.prefill.thaw()
        servers.decode.thaw()

    def test_tokens_equal_a_single_servers(self, pair, single):
        prompts = ["Hello", *(story(seed, n) for seed, n in enumerate((1, 4, 11, 30)))]
        assert [complete(pair, p) for p in prompts] == [single.complete(p) for p in prompts]
        until(lambda: loads(pair) == len(prompts), "the counts", 50)
        assert "use transport shm" in pair.decode.log()
        pair.prefill.wait_until_free()
        # So it was the notifications that freed them.
        assert "Releasing expired" not in pair.prefill.log()

    def test_late_bytes_after_an_abort_miss_the_next_request(self, pair):
        start_a_read_from_frozen_prefill(pair).close()
        assert_b_survives_the_thaw(pair, late_write=False)
        assert_well(pair)

    def test_late_bytes_after_a_timeout_miss_the_next_request(self, pair):
        assert start_a_read_from_frozen_prefill(pair).getresponse().status == 500
        assert_b_survives_the_thaw(pair, late_write=False)
        assert_well(pair)

    def test_a_half_that_comes_after_its_lease_reads_nothing(self, pair):
        params = prefill(pair, A)
        pair.prefill.wait_until_free()
        pair.prefill.complete(B, 1)
        assert pair.decode.complete(A, 8, params) == 500
        assert_well(pair)

    def test_a_killed_prefill_fails_its_request_and_serves_again_once_restarted(self, pair):
        client = start_a_read_from_frozen_prefill(pair)
        pair.prefill.kill()
        assert client.getresponse().status == 500
        assert pair.decode.complete(B, B_TOKENS) == pair.b
        pair.prefill.start()
        pair.prefill.wait()
        assert_well(pair)


class TestInTwoNamespaces:
    """TCP and recompute. No setting names an address: each back end finds its own."""

    @pytest.fixture(scope="class")
    @classmethod
    def link(cls):
        with Namespace() as namespace:
            yield namespace

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, folder, single, link):
        there, here = across(link)
        decode = server(folder, "decode", policy="recompute", **here)
        yield from pair_of(single, server(folder, "prefill", **there), decode)

    def test_tokens_equal_a_single_servers(self, pair, single):
        prompts = [story(1, 20), story(3, 9)]
        assert [complete(pair, p) for p in prompts] == [single.complete(p) for p in prompts]
        until(lambda: loads(pair) == len(prompts), "the counts", 50)
        assert "use transport tcp" in pair.decode.log()

    def test_an_abort_in_mid_flight(self, pair, link):
        params = prefill(pair, A)
        with link.slow("20mbit"):
            before = link.bytes_sent()
            client = pair.decode.begin(A, 8, params)
            until(lambda: link.bytes_sent() > before + 300_000, "the first bytes")
            client.close()
            assert pair.decode.complete(B, B_TOKENS) == pair.b
        assert_well(pair)

    def test_a_failed_load_is_recomputed(self, pair, single):
        answer = start_a_read_from_frozen_prefill(pair).getresponse().read().decode()
        assert str(single.complete(A)).replace(" ", "") in answer
        assert_b_survives_the_thaw(pair, late_write=False)
        assert_well(pair)


def test_the_push_connector_is_refused():
    program = """
import nixl_cu13
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import push_worker
from vllm.distributed.nixl_utils import NixlWrapper, nixl_agent_config

worker = object.__new__(push_worker.NixlPushConnectorWorker)
worker._nixl_wrapper_cls = NixlWrapper
worker._nixl_agent_config = nixl_agent_config(backends=["SPINLANE"])
worker._create_nixl_wrapper()
"""
    command = [sys.executable, "-m", "spinlane.nixl", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "refuses this caller: vLLM's NixlPushConnector" in done.stderr, done.stderr
