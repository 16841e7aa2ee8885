"""What can be registered and planned, and what is refused."""

import array
import contextlib
import ctypes
import mmap
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import python, share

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


class OnlyDLPack:
    def __init__(self, array):
        self.export = array.__dlpack__

    def __dlpack__(self, **keywords):
        return self.export(**keywords)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self):
        return self.export()


@pytest.mark.parametrize(
    ("view", "span"),
    [
        (lambda array: array.T, (0, 48)),
        (lambda array: array[1:3, 2:4], (16, 32)),
        (lambda array: array[::-2, ::-1], (12, 48)),
        (lambda array: array[1].view("V2")[::5], (12, 24)),
        (lambda array: np.broadcast_to(array[1], (9, 6)), (12, 24)),
        (lambda array: torch.from_numpy(array).T[1:], (2, 48)),
        (lambda array: torch.from_numpy(array)[2, 1].expand(7), (26, 28)),
        (lambda array: torch.from_numpy(array)[1:].untyped_storage(), (0, 48)),
        (lambda array: OnlyDLPack(array[1:3, 2:4]), (16, 32)),
        (lambda array: OnlyDLPack(torch.from_numpy(array)[1]), (12, 24)),
        (lambda array: OldDLPack(array[2:]), (24, 48)),
        (lambda array: torch.utils.dlpack.to_dlpack(torch.from_numpy(array)[3]), (36, 48)),
        (lambda array: spinlane.Address(array.ctypes.data + 3, np.int64(5), array), (3, 8)),
    ],
)
def test_a_view_stands_for_the_bytes_from_its_lowest_element_to_its_highest(engine, view, span):
    array = np.arange(24, dtype=np.int16).reshape(4, 6).copy()
    start, expected, alive = array.ctypes.data, array.tobytes()[slice(*span)], weakref.ref(array)
    region = engine.register(view(array))
    del array
    assert alive() is not None
    assert (region.address - start, bytes(region)) == (span[0], expected)
    region.close()
    assert alive() is None


def emptied():
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: torch.zeros(4, 4).to_sparse(), spinlane.InputError, "sparse"),
        (lambda: torch.zeros(4, device="meta"), spinlane.InputError, "meta"),
        (emptied, spinlane.InputError, "does not hold its elements"),
        (lambda: [], spinlane.InputError, "empty list"),
        (lambda: spinlane.Address(4096, 8), spinlane.InputError, "nothing is mapped"),
        (lambda: spinlane.Address(-1, 8), spinlane.InputError, "address is -1"),
        (lambda: (bytearray(8), "text"), TypeError, "a str"),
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
    regions = [engine.register(b"bytes"), engine.register([bytearray(1), OnlyDLPack(frozen)])]
    regions += [engine.register(frozen)]
    for region in [*regions, engine.register(bytearray(8), read_only=True)]:
        with pytest.raises(spinlane.InputError, match="read-only"):
            engine.receive(region)
        with pytest.raises(spinlane.InputError, match="read-only"):
            engine.myself().grant(region, "rw")


def test_registered_memory_cannot_be_moved(engine):
    buffer, tensor, array = bytearray(8), torch.zeros(8), np.zeros(8)
    with engine.register([buffer, array[2:], tensor[2:]]):
        engine.register(tensor.untyped_storage()).close()
        address = tensor.data_ptr()
        with pytest.raises(BufferError):
            buffer.extend(bytes(1 << 20))
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1 << 20, refcheck=False)
        for move in [
            lambda: tensor[:].resize_(1 << 20),
            lambda: tensor.untyped_storage().resize_(0),
            tensor.share_memory_,
            lambda: ForkingPickler.dumps(tensor),
        ]:
            with pytest.raises(RuntimeError, match=r"not resizable|has registered"):
                move()
        assert tensor.data_ptr() == address
    buffer.extend(b"free again")
    array.resize(9, refcheck=False)
    assert engine.register(tensor.share_memory_()).address == tensor.share_memory_().data_ptr()


def test_a_tensor_that_gets_other_memory_leaves_the_registered_bytes_alive(engine):
    tensor = torch.full((1 << 20,), 7, dtype=torch.uint8)
    region = engine.register(tensor)
    tensor.set_(torch.zeros(1 << 20, dtype=torch.uint8))
    assert bytes(region) == bytes([7]) * (1 << 20)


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
        lambda: engine.allocate(-1),
        lambda: engine.allocate(1 << 64),
        lambda: engine.signal(1 << 32),
        lambda: spinlane.wait_any([]),
        lambda: spinlane.copy(region[:2], region[4:]),
        lambda: spinlane.reduce(region, region, "mean", "u8"),
        lambda: spinlane.reduce(region, region, "sum", torch.complex64),
    ]:
        with pytest.raises(spinlane.InputError):
            call()


def test_an_argument_of_the_wrong_type_says_what_to_give(engine):
    region, me = engine.allocate(8), engine.myself()
    grant = me.grant(region, "w")
    remote = me.remote(grant.descriptor)
    for call, advice in [
        (lambda: me.send("text"), "text.encode"),
        (lambda: me.send(torch.zeros(1)), "register a tensor"),
        (lambda: me.receive(None), "engine.register"),
        (lambda: me.receive(region, reduce="sum"), "dtype="),
        (lambda: me.grant(np.zeros(1), "w"), "engine.register"),
        (lambda: me.remote(str(grant.descriptor)), "spinlane.Descriptor"),
        (lambda: me.receive_bytes("1s"), "seconds"),
        (lambda: remote.write(torch.zeros(1)), "engine.register"),
        (lambda: remote.write(region, after=True), "spinlane.Event"),
        (lambda: remote.write(region, forbid="packed"), "a list"),
        (lambda: remote.write(region, at=1.5), "an integer"),
        (lambda: region[0], "a slice"),
        (lambda: engine.scatter([remote]), "spinlane.Write"),
        (lambda: spinlane.wait_any([None]), "spinlane.Token"),
        (lambda: spinlane.copy(b"bytes", region), "engine.register"),
        (lambda: spinlane.Descriptor(grant), "str or the bytes"),
        (lambda: spinlane.Engine(nics=["tcp"]), "spinlane.Nic"),
        (lambda: spinlane.Event(0), "no PyTorch or CuPy stream"),
        (lambda: Plan.pages(1, [0], [0], strides=4), "source, destination"),
    ]:
        with pytest.raises(TypeError, match=advice):
            call()


def test_input_past_a_limit_or_the_memory_at_hand_raises():
    python(Path(__file__).with_name("big_input_program.py"))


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
