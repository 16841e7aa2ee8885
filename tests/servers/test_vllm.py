"""A real model in released vLLM servers, and what happens to the next request when one fails."""

from types import SimpleNamespace

import pytest
from processes import Namespace, until
from vllm_servers import Proxy, Server, across, running, story

# Any late byte of A in B's blocks changes what B says.
A = "Zebra stripes are black and white. " * 40
B = "Count on: " + ", ".join(map(str, range(1, 40))) + ","
B_TOKENS = 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def single(folder):
    server = Server(folder, "single", "--no-enable-prefix-caching")
    try:
        yield server
    finally:
        server.kill()


def pair_of(single, prefill, decode):
    with running(prefill, decode):
        single.wait()
        yield SimpleNamespace(
            prefill=prefill,
            decode=decode,
            proxy=Proxy(prefill, decode),
            b=single.complete(B, B_TOKENS),
        )


def assert_well(pair):
    """No block is held, and the next request is intact."""
    pair.prefill.wait_until_free()
    pair.decode.wait_until_free()
    loaded = pair.decode.transfers("done")
    assert pair.proxy.complete(B, B_TOKENS, cache_salt=str(loaded)) == pair.b
    until(lambda: pair.decode.transfers("done") == loaded + 1, "the load to be counted", 50)


def assert_b_survives_the_thaw(pair, late_write):
    """B takes A's blocks while prefill is frozen, and is running when it wakes."""
    pair.decode.wait_until_free()
    tokens = pair.decode.stream(B, B_TOKENS)
    first = next(tokens)
    pair.prefill.thaw()
    if late_write:
        until((pair.prefill.folder / "late-write-ended").exists, "the late write")
    assert [first, *tokens] == pair.b


class TestOnOneHost:
    """Shared memory. Decode runs the command for Mooncake, and prefill names the connector."""

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, folder, single):
        options = ["--no-enable-prefix-caching"]
        prefill = Server(folder, "prefill", *options)
        yield from pair_of(single, prefill, Server(folder, "decode", *options, launcher=True))

    @pytest.fixture
    def pair(self, servers):
        yield servers
        servers.prefill.thaw()
        servers.decode.thaw()

    @pytest.mark.ci
    def test_tokens_equal_a_single_servers(self, pair, single):
        prompts = [
            "Hello",
            *(story(seed, sentences) for seed, sentences in enumerate((1, 4, 11, 30))),
        ]
        assert [pair.proxy.complete(p) for p in prompts] == [single.complete(p) for p in prompts]
        for server, side in ((pair.prefill, "send"), (pair.decode, "load")):
            until(lambda s=server: s.transfers("done") == len(prompts), "the counts", 50)
            assert server.metric("spinlane_transfer_seconds_count", side=side) == len(prompts)
            until(lambda s=server: "MiB by shm/" in s.log(), "the figures in the log", 50)
        moved = [server.metric("spinlane_bytes_total") for server in (pair.prefill, pair.decode)]
        assert moved[0] == moved[1] > 0
        assert pair.decode.metric("spinlane_revocation_seconds_count") == len(prompts)

    @pytest.mark.ci
    def test_a_late_write_after_an_abort_misses_the_next_request(self, pair):
        pair.proxy.freeze_in(A, "write").close()
        assert_b_survives_the_thaw(pair, late_write=True)
        assert_well(pair)

    @pytest.mark.parametrize("point", ["write", "compute"])
    def test_a_late_write_after_a_timeout_misses_the_next_request(self, pair, point):
        assert pair.proxy.freeze_in(A, point).getresponse().status == 500
        assert_b_survives_the_thaw(pair, late_write=point == "write")
        assert_well(pair)

    def test_an_abort_frees_the_blocks_while_prefill_is_frozen(self, pair):
        aborted = pair.decode.transfers("aborted")
        pair.proxy.freeze_in(A, "compute").close()
        assert_b_survives_the_thaw(pair, late_write=False)
        assert pair.decode.transfers("aborted") == aborted + 1
        assert_well(pair)

    def test_a_request_whose_prefill_half_never_comes(self, pair):
        client = pair.decode.begin(A, 8, pair.proxy.halves()[1])
        until(pair.decode.holds_blocks, "decode to allocate A's blocks")
        client.close()
        assert_well(pair)

    def test_a_frozen_decode_does_not_keep_prefills_blocks(self, pair):
        client = pair.proxy.freeze_in(A, "write")
        pair.decode.freeze()
        pair.prefill.thaw()
        pair.prefill.wait_until_free()
        pair.decode.thaw()
        assert client.getresponse().status == 500
        assert_well(pair)

    def test_another_prompt_cannot_take_a_requests_cache(self, pair):
        to_prefill, to_decode = pair.proxy.halves()
        pair.prefill.complete(A, 1, to_prefill)
        assert pair.decode.complete(A.replace("black", "green"), 8, to_decode) == 500
        assert "two halves differ in their prompt" in pair.decode.log()
        assert_well(pair)

    def test_several_samples_and_several_prompts_in_one_request(self, pair):
        assert len(pair.proxy.complete(B, 4, n=2, temperature=1)) == 4
        assert pair.proxy.complete([B, story(1, 2)], 4) == pair.b[:4]
        assert_well(pair)

    def test_bad_params_fail_only_their_request(self, pair):
        good = pair.proxy.halves()[1]
        for bad in (
            {"transfer_id": [1]},
            {"remote_engine_id": "x"},
            {"remote_bootstrap_addr": ":"},
        ):
            assert pair.decode.complete(B, 2, good | bad) == 500
        assert pair.prefill.complete(B, 2, good) == 500
        assert pair.decode.complete(B, 2, pair.proxy.halves()[0]) == pair.b[:2]
        assert_well(pair)

    def test_a_killed_prefill_fails_its_request_and_serves_again_once_restarted(self, pair):
        client = pair.proxy.freeze_in(A, "compute")
        pair.prefill.kill()
        assert client.getresponse().status == 500
        assert pair.decode.complete(B, B_TOKENS) == pair.b
        pair.prefill.start()
        pair.prefill.wait()
        assert_well(pair)


class TestInTwoNamespaces:
    """TCP, prefix caching, chunked prefill and recompute. Now prefill runs Mooncake's command."""

    @pytest.fixture(scope="class")
    @classmethod
    def link(cls):
        with Namespace() as namespace:
            yield namespace

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, folder, single, link):
        there, here = across(link)
        prefill = Server(folder, "prefill", "--max-num-batched-tokens=100", launcher=True, **there)
        yield from pair_of(single, prefill, Server(folder, "decode", policy="recompute", **here))

    def test_tokens_equal_a_single_servers_with_prefixes_cached_on_either_side(self, pair, single):
        pair.prefill.complete(story(1, 12), 1)
        pair.decode.complete(story(2, 12), 1)
        prompts = [story(1, 20), story(2, 20), story(2, 20), story(2, 24), story(3, 9)]
        assert [pair.proxy.complete(p) for p in prompts] == [single.complete(p) for p in prompts]
        until(lambda: pair.decode.transfers("done") == len(prompts), "the counts", 50)
        assert pair.decode.metric("spinlane_bytes_total", path="tcp/packed") > 0
        assert all(s.metric("prefix_cache_hits_total") for s in (pair.prefill, pair.decode))

    def test_an_abort_in_mid_flight(self, pair, link):
        to_prefill, to_decode = pair.proxy.halves()
        pair.prefill.complete(A, 1, to_prefill)
        with link.slow("4mbit"):
            before = link.bytes_sent()
            client = pair.decode.begin(A, 8, to_decode)
            until(lambda: link.bytes_sent() > before + 300_000, "the first bytes")
            client.close()
            pair.decode.wait_until_free()
            assert pair.decode.complete(B, B_TOKENS) == pair.b
        assert pair.decode.transfers("aborted") == 1
        assert_well(pair)

    def test_a_failed_load_is_recomputed(self, pair, single):
        client = pair.proxy.freeze_in(A, "write")
        assert str(single.complete(A)).replace(" ", "") in client.getresponse().read().decode()
        assert pair.decode.transfers("failed") == 1
        assert_b_survives_the_thaw(pair, late_write=True)
        assert_well(pair)
