"""What can be registered and planned, and what is refused."""

import array
import contextlib
import ctypes
import mmap
import os

import numpy as np
import pytest
import torch
from conftest import share

import spinlane
from spinlane import Plan


def copy(engine, source, target, plan=None):
    me = engine.myself()
    with engine.register(target) as region, me.grant(region, "w") as grant:
        me.remote(grant.descriptor).write(engine.register(source), plan).wait()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
)
def test_tensors_of_any_type_move(pair, dtype):
    source, target = (torch.randn(8, 33) * 9).to(dtype), torch.zeros(10, 33, dtype=dtype)
    shared = share(pair, target[1:9])
    assert (shared.region.address, shared.region.gpu) == (target[1].data_ptr(), None)
    shared.remote.write(pair.a.register(source)).wait()
    assert torch.equal(target[1:9].view(torch.uint8), source.view(torch.uint8))
    assert not target[[0, 9]].view(torch.uint8).any()


@pytest.mark.parametrize(
    "target",
    [
        bytearray(8),
        array.array("H", [0] * 4),
        mmap.mmap(-1, 8),
        (ctypes.c_int32 * 2)(),
        np.zeros((), np.int64),
        np.zeros(1, "datetime64[s]"),
        np.zeros(1, [("Oh", "u4"), ("no", "u4")]),
        torch.nn.Parameter(torch.zeros(2)),
    ],
    ids=lambda target: type(target).__name__,
)
def test_any_buffer_is_registered_in_place(engine, target):
    copy(engine, b"12345678", target)
    assert bytes(engine.register(target)) == b"12345678"


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: torch.zeros(4, 4).T, spinlane.InputError, "not contiguous"),
        (lambda: torch.zeros(4, 4).to_sparse(), spinlane.InputError, "not contiguous"),
        (lambda: torch.zeros(4, device="meta"), spinlane.InputError, "meta"),
        (lambda: np.zeros(8)[::2], spinlane.InputError, "not contiguous"),
        (lambda: np.zeros(8, "datetime64[s]")[::2], spinlane.InputError, "not contiguous"),
        (lambda: np.zeros((4, 4), order="F"), spinlane.InputError, "not contiguous"),
        (lambda: np.array([None]), spinlane.InputError, "Python objects"),
        (lambda: [1, 2], TypeError, "no tensor"),
        (lambda: None, TypeError, "no tensor"),
    ],
)
def test_unsuitable_memory_is_refused(engine, make, error, text):
    with pytest.raises(error, match=text):
        engine.register(make())


def test_read_only_memory_is_no_destination(engine):
    frozen = np.zeros(8)
    frozen.flags.writeable = False
    regions = [engine.register(b"bytes"), engine.register(frozen)]
    for region in [*regions, engine.register(bytearray(8), read_only=True)]:
        with pytest.raises(spinlane.InputError, match="read-only"):
            engine.receive(region)
        with pytest.raises(spinlane.InputError, match="read-only"):
            engine.myself().grant(region, "rw")


def test_registered_memory_cannot_be_moved(engine):
    buffer, tensor = bytearray(8), torch.zeros(8)
    with engine.register(buffer), engine.register(tensor):
        with pytest.raises(BufferError):
            buffer.extend(bytes(1 << 20))
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.resize_(1 << 20)
    buffer.extend(b"free again")


@pytest.mark.parametrize(
    "pages",
    [
        [2, 0, 1],
        (np.int8(2), 0, 1),
        array.array("L", [2, 0, 1]),
        np.array([2, 9, 0, 9, 1])[::2],
        torch.tensor([2, 0, 1]),
        torch.tensor([2, 0, 1], dtype=torch.int32),
        *(np.array([2, 0, 1], f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)),
    ],
    ids=repr,
)
def test_page_numbers_come_from_any_integers(engine, pages):
    target = bytearray(b"." * 9)
    copy(engine, b"aabbcc", target, Plan.pages(2, pages, range(3), strides=(2, 3)))
    assert target == b"cc.aa.bb."


@pytest.mark.parametrize("form", [list, np.array, np.asfortranarray, torch.tensor])
def test_ranges_come_from_any_rows(engine, form):
    target = bytearray(b".....")
    copy(engine, b"abcdef", target, Plan.ranges(form([(4, 0, 2), (0, 4, 1)])))
    assert target == b"ef..a"


@pytest.mark.parametrize(
    ("pages", "error", "text"),
    [
        ([1.0], TypeError, "no integer"),
        (np.array([1.0]), TypeError, "must hold integers"),
        (np.array([True]), TypeError, "must hold integers"),
        (np.array([1], ">i4"), TypeError, "big-endian"),
        (torch.ones(1, dtype=torch.bfloat16), TypeError, "no integers"),
        ("1", TypeError, "no list"),
        ([-1], spinlane.InputError, "holds -1"),
        (np.array([-1]), spinlane.InputError, "holds -1"),
        (np.array([1 << 32]), spinlane.InputError, "holds 4294967296"),
        (np.array([[1]]), spinlane.InputError, "must be flat"),
        ([1, 2], spinlane.InputError, "2 source and 1 destination"),
    ],
)
def test_bad_page_numbers_are_refused(pages, error, text):
    with pytest.raises(error, match=text):
        Plan.pages(16, pages, [0])


def test_bad_arguments_are_refused(engine):
    region, me = engine.allocate(8), engine.myself()
    grant = me.grant(region, "w")
    for call in [
        lambda: Plan.ranges(np.zeros((3, 2), int)),
        lambda: Plan.ranges([(1, 2)]),
        lambda: Plan.pages(16, [0], [0], layers=2),
        lambda: region[4:9],
        lambda: region[-1:],
        lambda: region[::2],
        lambda: me.grant(region, "x"),
        lambda: me.remote(grant.descriptor).write(region, forbid=["pigeon"]),
        lambda: me.remote(grant.descriptor).write(region, message=bytes(1025)),
        lambda: me.raise_signal(1 << 30),
        lambda: me.receive_bytes(-1),
        lambda: me.receive_bytes(float("nan")),
        lambda: engine.connect("no port"),
        lambda: engine.accept(),
        lambda: engine.register(bytearray(8)).view(),
        lambda: spinlane.Engine(depth=0),
    ]:
        with pytest.raises(spinlane.InputError):
            call()
    for call in [lambda: me.send("text"), lambda: me.receive(None), lambda: spinlane.Event(0)]:
        with pytest.raises(TypeError):
            call()


def affinities():
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            yield os.sched_getaffinity(int(task))


def test_settings_come_from_keywords_and_are_checked(tmp_path):
    core = max(os.sched_getaffinity(0))
    (tmp_path / "spinlane.toml").write_text('listen = "127.0.0.1:0"')
    settings = {"forbid": ["shm", "verbs"], "secret": b"open", "verbs_gid_index": 3, "idle": None}
    nics = [spinlane.Nic("tcp", core=core, idle="sleep")]
    with spinlane.Engine(nics=nics, config=tmp_path / "spinlane.toml", **settings) as engine:
        assert {core} in affinities()
        assert spinlane.Engine(secret="open").connect(engine.address).transport == "tcp"
        with pytest.raises(spinlane.AuthError):
            spinlane.Engine(secret="shut").connect(engine.address)
    for settings, text in [
        ({"transprot": "tcp"}, "nearest is `transport`"),
        ({"drive": "inline"}, "always `thread`"),
        ({"nics": [spinlane.Nic("shm", core=[1000])]}, "1000"),
    ]:
        with pytest.raises(spinlane.ConfigError, match=text):
            spinlane.Engine(**settings)
