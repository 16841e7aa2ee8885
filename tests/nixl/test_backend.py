"""The NIXL back end, through NIXL's own Python API.

These need a process of their own: NIXL crashes as it loads behind conda-forge's PyTorch.
"""

import contextlib
import mmap
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from side import PACKAGE, PAGE, PATIENCE_S, Side, eventually

import spinlane.nixl

PROGRAM = str(Path(__file__).with_name("side.py"))
# `make test-nixl` also runs these on the emulated NIC.
TRANSPORTS = os.environ.get("SPINLANE_TEST_TRANSPORTS", "shm tcp").split()
# Far more than a link holds.
MANY = 8192
random = np.random.default_rng(1)


@pytest.fixture(scope="module", autouse=True)
def errors():
    spinlane.nixl.install(PACKAGE)
    return import_module(f"{PACKAGE}._bindings")


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


class Other:
    """A Side in a process of its own, under the launcher."""

    def __init__(self, **settings):
        command = [sys.executable, "-m", "spinlane.nixl", PROGRAM, repr(settings)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, expression):
        self.process.stdin.write(f"{expression}\n".encode())
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def start_other():
    with contextlib.ExitStack() as stack:

        def start(**settings):
            other = Other(**settings)
            stack.callback(other.kill)
            return other

        yield start


@pytest.fixture
def frozen(transport, start_other):
    """A side that has its grants, and a frozen process at its other end."""

    def start(**settings):
        other = start_other(pages=MANY, transport=transport)
        side = Side(MANY, transport=transport, **settings)
        side.meet(other("side.card()"))
        side.move("READ", [0], [0])
        other.freeze()
        return side, other

    return start


def pair(transport, pages=256, layers=(1, 1), devices=("cpu", "cpu")):
    one, other = (Side(pages, layers[i], devices[i], transport=transport) for i in range(2))
    one.meet(other.card())
    return one, other


def assert_moves(one, other, operation, near, far):
    """Exactly these pages change."""
    ours, theirs = one.bytes(), other.bytes()
    if operation == "READ":
        ours[near] = theirs[far]
    else:
        theirs[far] = ours[near]
    handle = one.start(operation, near, far, b"request\0 7")
    # The initiator is not polled meanwhile.
    assert other.hear(1) == [(one.name, b"request\0 7")]
    assert np.array_equal(one.bytes(), ours) and np.array_equal(other.bytes(), theirs)
    one.finish(handle)
    assert one.agent.get_xfer_telemetry(handle).totalBytes == len(near) * PAGE
    assert one.agent.query_xfer_backend(handle) == "SPINLANE"


def logged(caplog, text):
    return eventually(lambda: text in caplog.text)


@pytest.mark.parametrize("layers", [(1, 1), (8, 4), (512, 512)])
@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_scattered_pages_move_and_then_notify(transport, operation, layers, caplog):
    caplog.set_level("INFO", "spinlane")
    one, other = pair(transport, 1024, layers)
    assert_moves(one, other, operation, *(random.permutation(1024)[:700] for _ in range(2)))
    assert_moves(one, other, operation, np.arange(100, 900), np.arange(5, 805))
    assert logged(caplog, f"use transport {transport}, path")


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_gpu_memory(transport, devices, start_other):
    other = start_other(pages=1024, layers=4, device=devices[1], transport=transport)
    side = Side(1024, 8, devices[0], transport=transport)
    side.meet(other("side.card()"))
    near, far = random.permutation(1024), random.permutation(1024)
    ours, theirs = side.bytes(), other("side.bytes()")
    ours[near[:512]], theirs[far[512:]] = theirs[far[:512]], ours[near[512:]]
    side.move("READ", near[:512], far[:512])
    side.move("WRITE", near[512:], far[512:])
    assert np.array_equal(side.bytes(), ours) and np.array_equal(other("side.bytes()"), theirs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_agent_transfers_to_itself(device):
    side = Side(layers=4, device=device)
    side.meet()
    pages, expected = random.permutation(256), side.bytes()
    expected[pages[64:128]], expected[pages[128:192]] = expected[pages[:64]], expected[pages[192:]]
    side.move("WRITE", pages[:64], pages[64:128], b"written")
    side.move("READ", pages[128:192], pages[192:])
    side.agent.send_notif(side.name, b"alone")
    assert side.hear(2) == [(side.name, b"written"), (side.name, b"alone")]
    assert np.array_equal(side.bytes(), expected)


def test_pieces_of_any_length_and_a_request_that_is_posted_again(transport):
    one, other = pair(transport)
    pieces = [(3, 70_000, 1), (100, 5, 0), (4097, 9, 33), (9000, 100_001, 300_007)]
    near = one.agent.get_xfer_descs([(one.address + a, n, 0) for a, _, n in pieces], "DRAM")
    far = one.agent.get_xfer_descs([(other.address + b, n, 0) for _, b, n in pieces], "DRAM")
    handle = one.agent.initialize_xfer("WRITE", near, far, other.name, b"first")
    for notification, heard in ((b"", b"first"), (b"second", b"second")):
        one.pool += 1
        expected = other.bytes().ravel()
        for source, destination, length in pieces:
            expected[destination:][:length] = one.pool.ravel()[source:][:length]
        one.agent.transfer(handle, notification)
        one.finish(handle)
        assert other.hear(1) == [(one.name, heard)]
        assert np.array_equal(other.pool.ravel(), expected)


def test_notifications_of_any_length_keep_their_order(transport):
    one, other = pair(transport)
    sent = [random.bytes(n) for n in (0, 1, 1020, 1024, 1025, 3_000_000, *range(2000))]
    for each in sent:
        one.agent.send_notif(other.name, each)
    assert other.hear(len(sent)) == [(one.name, each) for each in sent]


def test_threads_in_both_directions_and_more_requests_than_a_port_holds(transport):
    one, other = pair(transport, 2048, (4, 2))
    other.meet(one.card())
    expected = [source.bytes()[:1024] for source in (other, one)]

    def work(side, first):
        pages = range(first, 1024, 2)
        for handle in [side.start("READ", [1024 + page], [page]) for page in pages]:
            side.finish(handle)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, [one, one, other, other], [0, 1, 0, 1]))
    assert np.array_equal([one.pool[1024:], other.pool[1024:]], expected)


def test_read_only_memory_can_be_read_and_not_written(transport, errors, caplog, tmp_path):
    one, other = Side(transport=transport), Side(transport=transport)
    (tmp_path / "file").write_bytes(random.bytes(PAGE))
    with open(tmp_path / "file") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    registered = other.agent.register_memory([(mapped.ctypes.data, PAGE, 0, "")], "DRAM")
    one.meet((other.card()[0], mapped.ctypes.data, 1, "DRAM"))
    one.move("READ", [3], [0])
    assert np.array_equal(one.pool[3], mapped)
    with pytest.raises(errors.nixlInvalidParamError):
        one.move("WRITE", [4], [0])
    assert logged(caplog, "lacks the right")
    other.agent.deregister_memory(registered)


def test_nothing_lands_after_the_release_of_a_read(frozen):
    side, other = frozen(grace="200ms")
    handle = side.start("READ", range(MANY), range(MANY), b"never sent")
    side.agent.release_xfer_handle(handle)
    side.pool[:] = 0
    other.thaw()
    side.move("READ", [0], [0], b"next")
    assert other("side.hear(1)") == [(side.name, b"next")]
    assert not side.pool[1:].any()


@pytest.mark.parametrize("end", ["release", "remove"])
def test_nothing_lands_at_the_target_after_the_end_of_a_write(frozen, end):
    side, other = frozen(grace="200ms")
    bystander = side.start("READ", [0], [0])
    handle = side.start("WRITE", range(1, MANY), range(1, MANY), b"never sent")
    # It lets the link fill. The engine then gives the write up long before the thaw.
    time.sleep(0.1)
    # NIXL holds the GIL while it waits.
    thawing = subprocess.Popen(["sh", "-c", f"sleep 0.7; kill -CONT {other.process.pid}"])
    if end == "release":
        side.agent.release_xfer_handle(handle)
    else:
        side.agent.remove_remote_agent(side.other)
    assert Path(f"/proc/{other.process.pid}/stat").read_text().rpartition(") ")[2][0] != "T"
    other("side.pool.fill(0)")
    thawing.wait()
    if end == "release":
        side.finish(bystander)
    else:
        side.meet(other("side.card()"))
    side.move("WRITE", [0], [0], b"next")
    assert other("side.hear(1), bool(side.pool[1:].any())") == ([(side.name, b"next")], False)


def test_releasing_one_write_leaves_the_others_whole(transport):
    one, other = pair(transport, MANY)
    for _ in range(5):
        one.pool += 1
        kept = one.start("WRITE", range(0, MANY, 2), range(0, MANY, 2))
        one.agent.release_xfer_handle(one.start("WRITE", range(1, MANY, 64), range(1, MANY, 64)))
        other.pool[1::2] = 0
        one.finish(kept)
        assert np.array_equal(one.pool[::2], other.pool[::2]) and not other.pool[1::2].any()


def test_deregistering_shuts_a_frozen_writer_out(transport, start_other):
    side, other = Side(MANY, transport=transport), start_other(pages=MANY, transport=transport)
    other(f"side.meet({side.card()})")
    side.pool[:] = 0
    # It starts to write the same pages many times over, and freezes among them.
    other(
        f"len(handles := [side.start('WRITE', range({MANY}), range({MANY})) for _ in range(200)])"
    )
    eventually(side.pool[0].any)
    other.freeze()
    side.deregister()
    side.pool[:] = 0
    side.register()
    other.thaw()
    eventually(lambda: other("side.has_failed(handles[-1])"))
    assert not side.pool.any()


def test_stale_metadata_and_lists_reach_nothing(transport, errors, caplog):
    one, other = pair(transport)
    one.move("WRITE", [0], [0])
    other.deregister()
    other.register()
    before = other.bytes()
    with pytest.raises(errors.nixlNotFoundError):
        one.move("WRITE", [1], [1])
    assert logged(caplog, "it has deregistered the memory")
    one.agent.remove_remote_agent(other.name)
    one.meet(other.card())
    prepared = one.make("WRITE", [1], [1])
    one.deregister()
    one.register()
    with pytest.raises(errors.nixlNotFoundError):
        one.agent.transfer(prepared)
        one.finish(prepared)
    assert np.array_equal(other.pool, before)
    one.meet(other.card())
    assert_moves(one, other, "WRITE", [1], [1])


def test_deregistering_ends_a_request_of_its_own(frozen, errors):
    side, other = frozen(grace="200ms")
    handle = side.start("READ", range(MANY), range(MANY))
    side.deregister()
    side.pool[:] = 0
    other.thaw()
    with pytest.raises(errors.nixlCancelledError):
        side.finish(handle)
    side.agent.send_notif(side.other, b"behind the read")
    other("side.hear(1)")
    assert not side.pool.any()


@pytest.mark.parametrize("fate", ["killed", "silent"])
def test_a_lost_agent_fails_its_requests_and_can_be_added_again(frozen, errors, fate):
    side, other = frozen(peer_timeout="2s")
    handle = side.start("WRITE", range(MANY), range(MANY))
    if fate == "killed":
        other.process.kill()
    with pytest.raises(errors.nixlRemoteDisconnectError):
        side.finish(handle)
    side.agent.release_xfer_handle(handle)
    # Before 1.5, NIXL has done that itself.
    if side.agent.check_remote_metadata(side.other):
        side.agent.remove_remote_agent(side.other)
    if fate == "silent":
        other.thaw()
        side.meet(other("side.card()"))
        side.move("READ", [1], [2])
        assert np.array_equal(side.pool[1], other("side.pool[2]"))


def test_work_waits_for_an_agent_that_is_frozen_when_it_is_added(transport, start_other):
    side, other = Side(transport=transport), start_other(transport=transport)
    card, page = other("side.card(), side.pool[2]")
    other.freeze()
    side.meet(card)
    side.agent.send_notif(side.other, b"early")
    side.agent.release_xfer_handle(side.start("READ", [0], [0], b"never sent"))
    handle = side.start("READ", [1], [2], b"read")
    other.thaw()
    side.agent.make_connection(side.other)
    side.finish(handle)
    assert np.array_equal(side.pool[1], page)
    assert other("side.hear(2)") == [(side.name, b"early"), (side.name, b"read")]


def test_notifications_leave_before_their_process_does(transport, start_other):
    side, other = Side(transport=transport), start_other(transport=transport)
    other(f"side.meet({side.card()})")
    other.process.communicate(b"side.agent.send_notif(side.other, bytes(2_000_000))\n")
    assert other.process.returncode == 0
    assert side.hear(1)[0][1] == bytes(2_000_000)


def test_an_agent_that_has_gone_or_has_another_secret_is_refused(errors, caplog):
    def refused(side, card, cause):
        with pytest.raises(errors.nixlRemoteDisconnectError):
            side.meet(card)
            side.agent.make_connection(side.other)
        assert logged(caplog, cause)

    side, gone = Side(), Side()
    card = gone.card()
    address = re.search(rb"127\.0\.0\.1:\d+", card[0])[0].decode()
    del gone
    refused(side, card, "hosts need the same SPINLANE_SECRET")
    successor = Side(listen=address)
    refused(Side(), card, "another agent listens")
    refused(Side(secret="wrong", listen="127.0.0.1:0"), successor.card(), "secret")


def test_the_metadata_has_the_advertised_address():
    one, other = Side(), Side(advertise="localhost")
    assert re.search(rb"localhost:\d+", other.card()[0])
    one.meet(other.card())
    assert_moves(one, other, "READ", [1], [2])


def test_bad_settings_and_memory_are_named(errors, caplog):
    with pytest.raises(errors.nixlBackendError):
        Side(transprot="tcp")
    assert logged(caplog, "the nearest is `transport`")
    with pytest.raises(errors.nixlBackendError):
        Side().agent.register_memory([(PAGE, PAGE, 0, "")], "DRAM")
    assert logged(caplog, "registering memory failed")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_agent_alone(transport, errors):
    # NIXL's telemetry has a thread, whose lock a child may inherit.
    one, other = (Side(transport=transport, telemetry=False) for _ in range(2))
    one.meet(other.card())
    if (child := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE_S)
            one.move("READ", [0], [0])
        except errors.nixlBackendError:
            other.deregister()
            del one, other
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    one.move("READ", [1], [2])
    assert np.array_equal(one.pool[1], other.pool[2])
