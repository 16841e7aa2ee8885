"""A real model in released SGLang servers, and what happens to the next request when one fails."""

import random
import time
from types import SimpleNamespace

import pytest
from processes import Namespace, until
from sglang_servers import Server, route
from vllm_servers import background, running, story, tiny_model

# A and B do not fit in a cache together, so B gets pages of A, and only once those are free.
A = "Zebra stripes are black and white. " * 50
B = "Count on: " + ", ".join(map(str, range(1, 40))) + ","
B_TOKENS = 40
PROMPTS = ["Hello", *(story(seed, sentences) for seed, sentences in enumerate((1, 4, 11, 20)))]


class TestRealModel:
    """`near` reaches decode by shared memory, and `far`, from another namespace, by TCP.

    `far` names the backend, and sends in chunks. The others run the command for Mooncake.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("sglang")
        with running(Server(folder, "null")) as (single,):
            answers = [single.generate(prompt) for prompt in PROMPTS]
            b = single.generate(B, B_TOKENS)
        assert len(b) == B_TOKENS
        with Namespace() as namespace:
            here, there = (
                {"host": Namespace.HERE},
                {"host": Namespace.THERE, "namespace": namespace},
            )
            # A frozen server stays connected, so that only a revocation can stop its write.
            here["env"] = there["env"] = {"SPINLANE_PEER_TIMEOUT": "10m"}
            with running(
                Server(folder, "prefill", **here),
                Server(folder, "prefill", "--chunked-prefill-size=128", launcher=False, **there),
                Server(folder, "decode", **here),
            ) as (near, far, decode):
                yield SimpleNamespace(
                    near=near, far=far, decode=decode, namespace=namespace, answers=answers, b=b
                )

    @pytest.fixture
    def servers(self, cluster):
        """Afterwards no page is held, and the next request is intact."""
        yield cluster
        for server in (cluster.near, cluster.far, cluster.decode):
            server.thaw()
        for prefill in (cluster.near, cluster.far):
            prefill.wait_until_free()
            cluster.decode.wait_until_free()
            assert route(prefill, cluster.decode, PROMPTS[1]) == cluster.answers[1]

    def begin_a(self, prefill, decode):
        room = prefill.room()
        halves = [background.submit(server.generate, A, **room) for server in (prefill, decode)]
        return room, *halves

    @pytest.mark.parametrize(("which", "transport"), [("near", "shm"), ("far", "tcp")])
    def test_tokens_equal_a_single_servers(self, servers, which, transport):
        prefill, decode = getattr(servers, which), servers.decode
        before = decode.metric("spinlane_revocation_seconds_count", outcome="success")
        answers = background.map(lambda prompt: route(prefill, decode, prompt), PROMPTS)
        assert list(answers) == servers.answers
        after = decode.metric("spinlane_revocation_seconds_count", outcome="success")
        assert after - before == len(PROMPTS)
        assert prefill.metric("spinlane_bytes_total", path=f"{transport}/packed") > 0
        until(lambda: f"MB written by {transport}/packed" in prefill.log(), "the log", 50)
        until(lambda: "revocations after success" in decode.log(), "the log", 50)

    @pytest.mark.parametrize(
        ("frozen", "other", "ending"),
        [("near", "far", "abort"), ("far", "near", "abort"), ("near", "far", "missed heartbeats")],
    )
    def test_a_freeze_just_before_the_write_misses_the_next_request(
        self, servers, frozen, other, ending
    ):
        frozen, other, decode = getattr(servers, frozen), getattr(servers, other), servers.decode
        frozen.freeze_at_next_write()
        room, _, a = self.begin_a(frozen, decode)
        until(frozen.is_frozen, "prefill to freeze")
        if ending == "abort":
            decode.abort(room)
        assert ("Aborted" if ending == "abort" else "Lost connection") in a.result()
        decode.wait_until_free()
        room = other.room()
        background.submit(other.generate, B, **room)
        b = decode.stream(B, B_TOKENS, **room)
        next(b)
        frozen.thaw()
        until((frozen.folder / "late-write-ended").exists, "the late write")
        assert list(b)[-1] == servers.b

    def test_an_abort_in_mid_flight(self, servers):
        sent = servers.namespace.bytes_sent()
        with servers.namespace.slow("2mbit"):
            room, at_prefill, at_decode = self.begin_a(servers.far, servers.decode)
            until(lambda: servers.namespace.bytes_sent() > sent + 300_000, "the write to begin")
            servers.decode.abort(room)
            assert "Aborted" in at_decode.result()
            room = servers.near.room()
            background.submit(servers.near.generate, B, **room)
            b = servers.decode.stream(B, B_TOKENS, **room)
            next(b)
        assert list(b)[-1] == servers.b
        assert isinstance(at_prefill.result(), str)

    def test_a_prefill_half_that_never_comes(self, servers):
        room = servers.near.room()
        a = background.submit(servers.decode.generate, A, **room)
        until(servers.decode.tokens_held, "decode to allocate A's pages")
        servers.decode.abort(room)
        assert "Aborted" in a.result()

    def test_prefill_frees_its_pages_while_decode_is_frozen(self, servers):
        servers.near.freeze_at_next_write()
        room, at_prefill, at_decode = self.begin_a(servers.near, servers.decode)
        until(servers.near.is_frozen, "prefill to freeze")
        servers.decode.freeze()
        servers.near.thaw()
        servers.near.abort(room)
        assert "Aborted" in at_prefill.result()
        servers.near.wait_until_free()
        servers.decode.thaw()
        assert isinstance(at_decode.result(), str)

    def test_prefill_is_killed_and_restarts(self, servers):
        servers.far.freeze_at_next_write()
        _, _, a = self.begin_a(servers.far, servers.decode)
        until(servers.far.is_frozen, "prefill to freeze")
        servers.far.kill()
        assert "is lost" in a.result()
        servers.far.start()
        assert route(servers.near, servers.decode, B, B_TOKENS) == servers.b
        servers.far.wait()


def test_a_start_without_the_plugin_is_refused(tmp_path):
    server = Server(tmp_path, "decode", env={"SPINLANE_TEST_DROP_HOOKS": "1"})
    try:
        assert server.process.wait(600) != 0
    finally:
        server.kill()
    assert "plugin has not taken its Mooncake backend over" in server.log()


def test_decode_frees_its_pages_by_itself_if_prefills_half_is_missing(tmp_path):
    model, env = tiny_model(tmp_path, "llama"), {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "10"}
    roles = [Server(tmp_path, mode, model=model, env=env) for mode in ("prefill", "decode")]
    with running(*roles) as (prefill, decode):
        expected, room = route(prefill, decode, B), prefill.room()
        assert len(expected) == 8
        assert "prefill half did not come within 10 s" in decode.generate(A, **room)
        decode.wait_until_free()
        assert "did not come" in prefill.generate(A, **room)

        room = prefill.room()
        assert "timed out" in prefill.generate(A, **room)
        assert "prefill half has ended" in decode.generate(A, **room)
        decode.wait_until_free()
        assert route(prefill, decode, B) == expected


def test_a_soak_gives_no_wrong_token_and_leaks_no_page(tmp_path):
    model, pick = tiny_model(tmp_path, "llama"), random.Random(0)
    prompts = [story(seed, 1 + seed % 9) for seed in range(20)]
    roles = [Server(tmp_path, mode, model=model) for mode in ("null", "prefill", "decode")]
    with running(*roles) as (single, prefill, decode):
        answers = {prompt: single.generate(prompt, 4) for prompt in prompts}
        single.kill()
        assert len({tuple(answer) for answer in answers.values()}) == len(prompts)
        served = 0
        for batch in range(250):
            requests = [(pick.choice(prompts), prefill.room()) for _ in range(4)]
            halves = [
                [background.submit(it.generate, prompt, 4, **room) for it in (prefill, decode)]
                for prompt, room in requests
            ]
            time.sleep(pick.uniform(0, 0.03))
            paused = pick.choice([prefill, decode]) if pick.random() < 0.2 else None
            if paused:
                paused.freeze()
            for _, room in requests:
                if pick.random() < 0.3:
                    background.submit(pick.choice([prefill, decode]).abort, room)
            if restarted := {80: prefill, 160: decode}.get(batch):
                restarted.kill()
                restarted.start()
            if paused:
                time.sleep(0.1)
                paused.thaw()
            for (prompt, room), (at_prefill, at_decode) in zip(requests, halves, strict=True):
                answer = settle(room, {prefill: at_prefill, decode: at_decode})
                if isinstance(answer, list):
                    assert answer == answers[prompt]
                    served += 1
            if restarted:
                restarted.wait()
        assert served > 500
        for server in (prefill, decode):
            server.wait_until_free()


def settle(room, halves):
    """Decode's answer. As a router does, it aborts one half if the other has failed."""

    def has_failed(half):
        return half.done() and (half.exception() or isinstance(half.result(), str))

    def have_ended():
        if any(map(has_failed, halves.values())):
            for server in (server for server, half in halves.items() if not half.done()):
                background.submit(server.abort, room).exception()
        return all(half.done() for half in halves.values())

    until(have_ended, f"room {room['rid']} to end", patience=120)
    *_, at_decode = halves.values()
    return at_decode.exception() or at_decode.result()
