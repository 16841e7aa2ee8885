"""spinlane.serving between NumPy caches. tests/servers has it inside the servers."""

import contextlib
import itertools
import time
from dataclasses import dataclass

import numpy as np
import pytest
from conftest import PATIENCE_S, ROOT, last_json, python

from spinlane.serving import SKIP, Layout, MismatchError, Node, Part, model_facts
from spinlane.serving.layout import check_covered, shares

BLOCKS = 8


def layout_of(cache, rank=0, size=1, facts=None):
    part = Part(
        "kv", 0, cache.ctypes.data, BLOCKS, cache.strides[0], cache.shape[1:], cache.strides[1:]
    )
    return Layout(facts or {}, [part], rank, size)


@dataclass(frozen=True)
class At:
    address: str

    def addresses(self):
        return [[self.address]]


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(params=["shm", "tcp"])
def start(request):
    with contextlib.ExitStack() as stack:

        def node(fill, facts=None):
            cache = np.full((BLOCKS, 2, 4096), fill, np.uint8)
            made = Node(layout_of(cache, facts=facts), cache, "127.0.0.1", transport=request.param)
            return stack.enter_context(contextlib.closing(made)), cache

        yield node


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 12])
@pytest.mark.parametrize("heads_innermost", [False, True])
def test_any_two_rank_counts_copy_each_head_once(heads, heads_innermost):
    whole = np.random.default_rng(0).integers(1, 256, (BLOCKS, heads, 3, 5), np.uint8)

    def ranks(size):
        for rank in range(size):
            first = rank * heads // size
            cache = whole[:, first : first + max(heads // size, 1)].copy()
            if heads_innermost:
                cache = cache.swapaxes(1, 2).copy().swapaxes(1, 2)
            yield cache, layout_of(cache, rank, size).end_to_end()[1]

    sizes = [size for size in range(1, 13) if heads % size == 0 or size % heads == 0]
    for at_prefill, at_decode in itertools.product(sizes, sizes):
        prefills = list(ranks(at_prefill))
        for right, decode in ranks(at_decode):
            partners = [prefills[rank] for rank in decode.partners(at_prefill)]
            check_covered([layout for _, layout in partners], decode)
            got = np.zeros(right.size, int)
            for cache, prefill in partners:
                assert decode.tp_rank in prefill.partners(at_decode)
                for share in shares(prefill, decode).values():
                    for source, to, length in share.rows(np.arange(BLOCKS), np.arange(BLOCKS)):
                        got[to : to + length] += cache.ravel("K")[source : source + length]
            assert np.array_equal(got, right.ravel("K")), (at_prefill, at_decode)


def test_caches_that_do_not_add_up_are_refused():
    two, three = (np.zeros((BLOCKS, heads, 8), np.uint8) for heads in (2, 3))
    with pytest.raises(MismatchError, match=r"kv is \(2, 8\) on 1 ranks at prefill and \(3, 8\)"):
        shares(layout_of(two), layout_of(three))
    with pytest.raises(MismatchError, match="decode needs kv, which prefill lacks"):
        check_covered([Layout({}, [])], layout_of(two))


def test_a_load_gets_the_blocks_that_it_names_and_no_others(start):
    (prefill, source), (decode, cache) = start(0), start(0)
    source[:] = np.arange(1, BLOCKS + 1)[:, None, None]
    load, offer = decode.expect("a", At(prefill.engine.address)), prefill.offer("a", {"n": 1})
    load.start([[SKIP, 5, 0]], {"n": 1})
    early = offer.lend([[7, 2]])
    early.ready()
    until(lambda: cache[5].all())
    early.end()
    until(lambda: early.done)
    assert not load.done
    source[2] = 99
    offer.lend([[7, 2, 3]], last=True).ready()
    until(lambda: load.done and offer.done)
    assert load.failure is offer.failure is None
    assert [np.unique(block).item() for block in cache] == [4, 0, 0, 0, 0, 3, 0, 0]
    (report,) = decode.take_reports()
    assert sum(report.nbytes.values()) == 2 * cache[0].nbytes
    assert report.revocation_seconds is not None


@pytest.mark.parametrize("lent", [[1], [1, SKIP]])
def test_a_part_of_a_cache_is_never_a_load(start, lent):
    (prefill, _), (decode, _) = start(1), start(0)
    load, offer = decode.expect("a", At(prefill.engine.address)), prefill.offer("a")
    load.start([[3, 4]])
    offer.lend([lent], last=True).ready()
    until(lambda: load.done and offer.done)
    assert "prefill does not hold all that decode needs of kv" in load.failure


def test_an_offer_that_comes_after_the_abort_ends_at_once(start):
    (prefill, _), (decode, cache) = start(1), start(0)
    load = decode.expect("a", At(prefill.engine.address))
    load.start([[3]])
    load.abort()
    until(lambda: load.done)
    offer = prefill.offer("a")
    offer.lend([[0]], last=True).ready()
    until(lambda: offer.done)
    assert (load.failure, offer.failure) == ("it was aborted", "decode gave it up")
    assert not cache.any()


def test_a_fine_tune_is_told_from_its_model(start, tmp_path):
    facts = []
    for name, byte in (("here", b"a"), ("there", b"a"), ("tuned", b"b")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(b"h" * 5000 + byte * 100_000)
        facts.append(model_facts({"_name_or_path": name, "hidden_size": 8}, tmp_path / name))
    assert facts[0] == facts[1]
    (prefill, _), (decode, _) = start(1, facts[0]), start(0, facts[2])
    load = decode.expect("a", At(prefill.engine.address))
    until(lambda: load.done)
    assert "the digest of the model's weights is" in load.failure


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(
    "memory", ["host", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "vmm"))]
)
def test_between_processes_with_prefill_frozen(transport, memory):
    figures = last_json(python(ROOT / "tests/python/serving_program.py", transport, memory))
    path = "cuda-ipc" if transport == "shm" and memory != "host" else "packed"
    assert figures["paths"] == [f"{transport}/{path}"]
