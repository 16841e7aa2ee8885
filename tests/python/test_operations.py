"""Many tensors as one region, atomics, scatters, local copies and reductions."""

import numpy as np
import pytest
import torch
from conftest import PATIENCE_S, share

import spinlane
from spinlane import Plan


def test_a_list_is_one_region_with_its_items_end_to_end(engine):
    items = [torch.ones(3, dtype=torch.uint8), bytearray(), bytearray(b"ab"), np.full(1, 9, "u1")]
    region = engine.register(items)
    assert (region.offsets, bytes(region)) == ([0, 3, 3, 5], b"\1\1\1ab\t")
    assert (region[1:].address, region[5:].address) == (
        items[0].data_ptr() + 1,
        items[3].ctypes.data,
    )


def test_a_tensor_for_each_layer_moves_with_one_grant_and_one_plan(pair):
    ours = [torch.randn(4, 8) for _ in range(5000)]
    theirs = [torch.zeros(6, 8) for _ in ours]
    plan = Plan.pages(32, [3, 0], [1, 5], layers=len(ours), layer_strides=(4 * 32, 6 * 32))
    shared = share(pair, theirs)
    shared.remote.write(pair.a.register(ours), plan).wait(PATIENCE_S)
    expected = torch.zeros(len(ours), 6, 8)
    expected[:, [1, 5]] = torch.stack(ours)[:, [3, 0]]
    assert torch.equal(torch.stack(theirs), expected)
    assert len(bytes(shared.grant.descriptor)) < 200


def test_atomic_operations_give_what_the_word_held(pair):
    words = np.array([5, 7], np.uint64)
    shared = share(pair, words, "a")
    assert shared.remote.fetch_add(8, 3).wait(PATIENCE_S).value == 7
    assert shared.remote.fetch_add(8, -1).wait(PATIENCE_S).value == 10
    assert shared.remote.compare_swap(0, 4, 1).wait(PATIENCE_S).value == 5
    done = shared.remote.compare_swap(0, 5, 2**64 - 1).wait(PATIENCE_S)
    assert (done.value, done.nbytes, words.tolist()) == (5, 8, [2**64 - 1, 9])
    with pytest.raises(spinlane.InputError, match="lacks the right"):
        share(pair, words, "rw").remote.fetch_add(0, 1)


def test_a_scatter_writes_to_several_peers_with_one_token(pair):
    theirs, ours, me = bytearray(b"...."), bytearray(b"...."), pair.a.myself()
    shared, source, region = share(pair, theirs), pair.a.register(b"abcd"), pair.a.register(ours)
    grant = me.grant(region, "w")
    writes = [
        spinlane.Write(shared.remote, source[:2], at=1, message=b"there"),
        spinlane.Write(me.remote(grant.descriptor), source, Plan.ranges([(3, 0, 1)]), signal=1),
    ]
    with pytest.raises(spinlane.InputError, match="past the end"):
        pair.a.scatter([*writes, spinlane.Write(shared.remote, source, at=1)])
    assert pair.a.scatter(writes).wait(PATIENCE_S).nbytes == 3
    pair.a.expect_signal(1, 1).wait(PATIENCE_S)
    assert (pair.to_a.receive_bytes(PATIENCE_S), theirs, ours) == (b"there", b".ab.", b"d...")
    assert pair.a.signal(1) == 1


def test_a_local_copy_needs_no_peer(engine):
    target = bytearray(b"......")
    source, region = engine.register(b"aabbcc"), engine.register(target)
    spinlane.copy(source, region, Plan.pages(2, [2], [0]))
    spinlane.copy(source[:1], region[5:], after=spinlane.NOW)
    assert target == b"cc...a"


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, "f16"),
        (torch.float32, np.float32),
        (torch.int64, np.dtype("i8")),
        (torch.uint8, torch.uint8),
    ],
)
def test_reductions_run_locally_and_in_a_receive(pair, dtype, name):
    ours, theirs = torch.tensor([[1, 6, 3], [4, 2, 3]], dtype=dtype)
    region = pair.a.register(ours)
    spinlane.reduce(pair.a.register(theirs), region, "max", name)
    assert ours.tolist() == [4, 6, 3]
    for receiver, how in [(pair.to_b, "sum"), (pair.a, "product")]:
        pair.to_a.send(pair.b.register(theirs))
        receiver.receive(region, reduce=how, dtype=name).wait(PATIENCE_S)
    assert ours.tolist() == [32, 16, 18]
