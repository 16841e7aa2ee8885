"""The connector between vLLM's own schedulers and caches, with every byte checked."""

import contextlib
import json
import logging
import random
import select
import socket
import urllib.error

import pytest
from processes import free_port, open_url, until
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.request import RequestStatus
from vllm_engines import Engine, halves, prompt, run

import spinlane
from spinlane.serving.sender import Sender
from spinlane.vllm import worker

pytestmark = pytest.mark.ci
SERVED, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def engine(role, *arguments, **options):
            made = Engine(tmp_path, f"kv_{role}", *arguments, **options)
            return stack.enter_context(contextlib.closing(made))

        yield engine


@pytest.fixture
def log(caplog):
    logging.getLogger("spinlane").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("spinlane").removeHandler(caplog.handler)


def send(prefill, decode, tokens):
    to_prefill, to_decode = halves(prefill)
    return prefill.add(tokens, 1, to_prefill), decode.add(tokens, 3, to_decode)


def assert_loaded(decode, request):
    """Decode computed only the prompt's last token, and its own."""
    assert request.status == SERVED
    assert decode.computed[request.request_id] == 3


def assert_serves(prefill, decode, lengths=(2, 16, 17, 55, 200)):
    requests = [send(prefill, decode, prompt(length, length))[1] for length in lengths]
    run(decode, prefill)
    for request in requests:
        assert_loaded(decode, request)


def asks_first(prefill, decode, tokens):
    """Starts a request, and returns once decode's grant is at prefill, which has not stepped."""
    requests = send(prefill, decode, tokens)
    sender = prefill.workers[0][0]._worker.node._sender

    def has_asked():
        transfer = sender._transfers.get(requests[0].kv_transfer_params["transfer_id"])
        return transfer and any(to.remote for to in list(transfer.destinations.values()))

    run(decode, to=has_asked)
    return requests


@pytest.mark.parametrize(
    ("layers", "both", "at_prefill", "at_decode"),
    [
        ("FF", {}, {"tp": 4}, {}),
        ("FF", {}, {}, {"tp": 4}),
        ("FF", {"heads": 6}, {"tp": 2}, {"tp": 3}),
        ("FF", {"heads": 2}, {"tp": 4}, {}),
        ("FF", {"heads": 2}, {}, {"tp": 4}),
        ("FF", {"layout": "LBNHC"}, {"tp": 2}, {}),
        ("FF", {"layout": "BLHNC"}, {"blocks": 99}, {"tp": 2}),
        ("FF", {"kernel_block_size": 8}, {"tp": 2}, {}),
        ("FFFFFF", {}, {"pp": 2, "tp": 2}, {"pp": 3}),
        ("LL", {}, {"tp": 4}, {"tp": 2}),
        ("LL", {"layout": "BLNHC"}, {"tp": 2}, {"tp": 3}),
        ("SS", {}, {"chunk": 50}, {}),
        ("SFSF", {"prefix_caching": True}, {"tp": 2, "chunk": 50}, {"pp": 2}),
        ("RRF", {}, {"chunk": 50}, {"tp": 2}),
        ("RFRF", {"conv_dim_first": True}, {"tp": 4}, {"tp": 2, "pp": 2}),
        ("FF", {"extra": {"mooncake_protocol": "tcp", "transfer_mode": "request"}}, {}, {}),
    ],
    ids=str,
)
def test_every_byte_arrives(start, layers, both, at_prefill, at_decode):
    prefill = start("producer", layers, **both, **at_prefill)
    assert_serves(prefill, start("consumer", layers, **both, **at_decode))


def test_a_prompt_of_one_token_has_no_state_to_send(start):
    prefill, decode = start("producer", "RF"), start("consumer", "RF")
    _, request = send(prefill, decode, [11])
    run(decode, prefill)
    assert_loaded(decode, request)


@pytest.mark.parametrize("layers", ["FF", "SF"])
def test_only_what_decode_lacks_is_sent(start, layers):
    prefill, decode = (start(r, layers, prefix_caching=True) for r in ("producer", "consumer"))
    for length in (100, 100, 110):
        _, request = send(prefill, decode, prompt(0, 200)[:length])
        run(decode, prefill)
        assert_loaded(decode, request)
    first, *later = (sum(report["nbytes"].values()) for report in decode.reports)
    assert later == [2 * 4 * 16 * 64] * 2
    assert first > 4 * later[0]


def test_layers_arrive_while_prefill_computes_the_next(start, monkeypatch):
    monkeypatch.setattr(worker, "_LAYERWISE_BYTES", 1)
    prefill, decode = start("producer", "FFF"), start("consumer", "FFF")
    _, request = asks_first(prefill, decode, prompt(0, 100))
    there, seen = decode.workers[0][2], []

    def after_layer(layer):
        until(lambda: bool(there[layer].view(-1).ne(0).any()), f"{layer} to arrive", 50)
        seen.append([bool(there[name].ne(0).any()) for name in sorted(there)])

    prefill.after_layer = after_layer
    run(prefill, decode)
    assert seen == [[True, False, False], [True, True, False], [True, True, True]]
    assert_loaded(decode, request)


@pytest.mark.parametrize("end", ["abort", "preemption"])
def test_prefill_keeps_blocks_that_a_write_still_reads(start, monkeypatch, end):
    prefill, decode = start("producer", chunk=64), start("consumer")
    first, request = asks_first(prefill, decode, prompt(0, 200))
    with monkeypatch.context() as patch:
        patch.setattr(Sender, "_collect", lambda *_: None)  # No write seems to end.
        prefill.step()
        if end == "abort":
            prefill.abort(first)
        else:
            prefill.scheduler.running.remove(first)
            prefill.scheduler._preempt_request(first, 0.0)
        assert prefill.used_blocks() == 4
        assert not prefill.is_idle()
    run(prefill, decode)
    if end == "abort":
        assert request.status == FAILED
    else:
        assert_loaded(decode, request)


def test_random_aborts_under_memory_pressure_leak_nothing(start):
    options = {"blocks": 70, "chunk": 48, "prefix_caching": True}
    prefill = start("producer", "SF", tp=2, **options)
    decode = start("consumer", "SF", policy="recompute", **options)
    pick, live = random.Random(0), []
    for number in range(60):
        live.append(send(prefill, decode, prompt(number % 20, pick.randrange(2, 150))))
        while sum(not request.is_finished() for _, request in live) > 3:
            for side, engine in enumerate((prefill, decode)):
                engine.step()
                if pick.random() < 0.1:
                    engine.abort(pick.choice(live[-4:])[side])
    run(prefill, decode)
    assert {request.status for _, request in live} <= {SERVED, RequestStatus.FINISHED_ABORTED}
    assert any(report["outcome"] == "done" for report in decode.reports)


@pytest.mark.parametrize(
    ("at_decode", "named"),
    [
        ({"dtype": "bfloat16"}, "the data type is float32 at prefill and bfloat16 at decode"),
        ({"block_size": 32}, "the block size is 16 at prefill and 32 at decode"),
        ({"layout": "LBNHC"}, "the KV cache's layout is LBHNC at prefill and LBNHC at decode"),
        ({"model": {"rms_norm_eps": 0.5}}, "the model's rms_norm_eps is 1e-06 at prefill and 0.5"),
        ({"head_size": 16}, "the shape of model.layers.0.attn is (4, 1, 16, 64) on 1 ranks"),
        ({"layers": "SS"}, "(SlidingWindowManager, AttentionSpec"),
    ],
    ids=str,
)
def test_a_server_that_does_not_fit_is_refused_with_the_difference(start, log, at_decode, named):
    prefill, decode = start("producer"), start("consumer", **at_decode)
    for _ in range(2):
        _, request = send(prefill, decode, prompt(0, 40))
        run(decode, prefill)
        assert request.status == FAILED
    assert named in log.text
    assert not any(tensor.any() for tensor in decode.workers[0][2].values())


@pytest.mark.parametrize("layers", ["FF", "RF"])
def test_a_failed_load_is_recomputed(start, layers):
    prefill = start("producer", layers, chunk=32)
    decode = start("consumer", layers, tp=2, policy="recompute")
    first, request = asks_first(prefill, decode, prompt(0, 100))
    prefill.step()
    prefill.abort(first)
    run(prefill, decode)
    assert request.status == SERVED
    assert decode.computed[request.request_id] == 102


def test_a_half_that_never_comes_frees_the_other(start, log):
    prefill, decode = start("producer", extra={"pairing_timeout": 0.1}), start("consumer")
    prefill.add(prompt(0, 40), 1, halves(prefill)[0])
    request = decode.add(prompt(1, 40), 3, halves(prefill)[1])
    run(prefill, decode)
    assert request.status == FAILED
    assert "decode half did not come" in log.text
    assert "prefill half did not come" in log.text


def test_an_abort_before_decode_has_blocks_frees_prefills(start):
    prefill, decode = start("producer", tp=2), start("consumer")
    _, request = send(prefill, decode, prompt(0, 40))
    decode.abort(request)
    run(decode, prefill)


def test_prefill_stops_at_the_prompt_if_it_sends_a_state(start):
    prefill, decode = start("producer", "RF"), start("consumer", "RF")
    to_prefill, to_decode = halves(prefill)
    prefill.add(prompt(0, 40), 5, to_prefill)
    request = decode.add(prompt(0, 40), 3, to_decode)
    run(prefill, decode)
    assert_loaded(decode, request)


def test_only_the_first_of_several_samples_has_a_part_in_the_transfer(start):
    prefill, decode = start("producer"), start("consumer")
    to_prefill, to_decode = halves(prefill)
    for sample, computed in enumerate((3, 42)):
        prefill.add(prompt(0, 40), 1, to_prefill, name=f"{sample}_a")
        request = decode.add(prompt(0, 40), 3, to_decode, name=f"{sample}_a")
        run(prefill, decode)
        assert (request.status, decode.computed[request.request_id]) == (SERVED, computed)


def test_sleep_and_wake(start):
    prefill, decode = start("producer"), start("consumer")
    assert_serves(prefill, decode, [40])
    for engine in (prefill, decode):
        connector, _, tensors = engine.workers[0]
        for _ in range(2):
            connector.unregister_kv_caches()
        for tensor in tensors.values():
            tensor.zero_()
        for _ in range(2):
            connector.restore_kv_caches()
        assert_serves(prefill, decode, [40])


def test_an_engine_id_outlives_a_restart(start):
    prefill, decode = start("producer"), start("consumer")
    assert_serves(prefill, decode, [40])
    to_prefill, to_decode = halves(prefill)
    orphan = decode.add(prompt(0, 40), 3, halves(prefill)[1])
    decode.step()
    prefill.close()
    run(decode)
    assert orphan.status == FAILED
    prefill = start("producer", tp=2, port=prefill.port)
    prefill.add(prompt(1, 40), 1, to_prefill)
    request = decode.add(prompt(1, 40), 3, to_decode)
    run(prefill, decode)
    assert_loaded(decode, request)


def test_servers_of_both_roles_serve_each_other_at_once(start):
    a, b, c = start("both"), start("both", tp=2), start("both")
    pairs = [(a, b), (b, a), (a, c), (c, b), (a, a)]
    requests = [(d, send(p, d, prompt(n, 70))[1]) for n, (p, d) in enumerate(pairs)]
    run(a, b, c)
    for decode, request in requests:
        assert_loaded(decode, request)


def test_data_parallel_ranks_share_a_bootstrap_server(start):
    first, decode = start("producer"), start("consumer")
    second = start("producer", port=first.port, parallel={"data_parallel_index": 1})
    to_prefill, to_decode = halves(first, dp_rank=1)
    second.add(prompt(0, 40), 1, to_prefill)
    request = decode.add(prompt(0, 40), 3, to_decode)
    run(second, decode)
    assert_loaded(decode, request)


def test_a_listed_server_needs_no_signed_engine_id(start):
    prefill = start("producer")
    decode = start("consumer", extra={"prefill_servers": [f"127.0.0.1:{prefill.port}"]})
    to_prefill, to_decode = halves(prefill)
    to_decode["remote_engine_id"] = prefill.config.kv_transfer_config.engine_id
    prefill.add(prompt(0, 40), 1, to_prefill)
    request = decode.add(prompt(0, 40), 3, to_decode)
    run(prefill, decode)
    assert_loaded(decode, request)


def test_bad_params_fail_their_request_and_contact_nobody(start):
    prefill, decode = start("producer"), start("consumer")
    good, port = halves(prefill)[1], free_port()
    moved = good["remote_engine_id"].replace(str(prefill.port), str(port))
    with socket.create_server(("127.0.0.1", port)) as bystander:
        url = f"http://127.0.0.1:{port}"
        changes = [{"remote_bootstrap_addr": url, "remote_engine_id": id} for id in ("x", moved)]
        changes += [{"remote_bootstrap_addr": url}, {"do_remote_decode": True}]
        for key in ("transfer_id", "remote_bootstrap_addr", "remote_engine_id"):
            changes += [{key: value} for value in (None, "", 7, ["a"], {}, "a" * 9999, "a\nb")]
        changes += [{"remote_bootstrap_addr": text} for text in ("http://[", "a:b", "a:99999")]
        requests = [decode.add(prompt(0, 20), 3, halves(prefill)[1] | change) for change in changes]
        plain = [decode.add(prompt(0, 20), 3, params) for params in ("text", [1], {})]
        run(decode)
        assert select.select([bystander], [], [], 0)[0] == []
    assert {request.status for request in requests} == {FAILED}
    assert {request.status for request in plain} == {SERVED}
    assert_serves(prefill, decode, [40])


def test_another_secret_is_refused(start, log, monkeypatch, tmp_path):
    monkeypatch.setenv("SPINLANE_SECRET", "one")
    prefill = start("producer")
    monkeypatch.setenv("SPINLANE_SECRET", "another")
    stranger = start("consumer")
    request = stranger.add(prompt(0, 40), 3, halves(prefill)[1])
    run(stranger)
    assert request.status == FAILED
    assert "not signed with this server's secret" in log.text

    url = f"http://127.0.0.1:{prefill.port}"
    with open_url(url + "/query") as answer:
        entry = json.load(answer)["0"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        open_url(url + "/register", entry | {"dp_rank": 1})

    monkeypatch.delenv("SPINLANE_SECRET")
    (tmp_path / "key").write_text("one\n")
    (tmp_path / "spinlane.toml").write_text('deadline = 40s\nsecret_file = "key"  # relative\n')
    monkeypatch.setenv("SPINLANE_CONFIG", str(tmp_path / "spinlane.toml"))
    assert_serves(prefill, start("consumer"), [40])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra": {"transfer_engine": "tent"}}, "would go round spinlane"),
        ({"extra": {"mooncake_protocol": "nvlink"}}, "must be rdma or tcp or efa"),
        ({"extra": {"timeout": "soon"}}, "must be a positive number of seconds"),
        ({"parallel": {"prefill_context_parallel_size": 2}}, "Use tensor or pipeline parallelism"),
        ({"layout": "LHBNC"}, "Unset VLLM_KV_CACHE_LAYOUT"),
    ],
    ids=str,
)
def test_what_cannot_be_done_right_stops_the_start(start, options, cause):
    with pytest.raises(ValueError, match=cause):
        start("producer", **options)


def test_a_missing_hook_stops_the_start(start, monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "get_transfer_results")
    with pytest.raises(
        spinlane.ConfigError, match=r"lacks KVConnectorBase_V1.get_transfer_results"
    ):
        start("consumer")
