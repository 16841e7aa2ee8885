"""What spinlane.weights moves, and what it refuses. test_weights_faults.py has what goes wrong."""

import contextlib
import json
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import PATIENCE_S

import spinlane
from spinlane.weights import MismatchError, Receiver, Sender, Shard, map_safetensors, reads

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Link:
    """Some ranks of a trainer, and one server."""

    def __init__(self, stack, ranks=1, **settings):
        self.threads = stack.enter_context(ThreadPoolExecutor(ranks))
        self.senders = [stack.enter_context(Sender(**settings)) for _ in range(ranks)]
        self.receiver = Receiver([each.address for each in self.senders], name="s", **settings)
        stack.enter_context(self.receiver)
        self.version = 0

    def move(self, sources, into, **keywords):
        self.version += 1
        sources = sources if isinstance(sources, list) else [sources]
        sending = [
            self.threads.submit(sender.send, source, self.version, timeout=PATIENCE_S)
            for sender, source in zip(self.senders, sources, strict=True)
        ]
        try:
            assert self.receiver.receive(into, timeout=PATIENCE_S, **keywords) == self.version
        finally:
            self.reports = [each.result() for each in sending]
        assert self.receiver.version == self.version
        assert all((each.served, each.failed) == (["s"], {}) for each in self.reports)


@pytest.fixture
def link():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **settings: Link(stack, *arguments, **settings)


def noise(*shape, dtype=torch.float32, device="cpu"):
    """Any bits, so NaNs with payloads too."""
    size = (torch.Size(shape).numel() * dtype.itemsize,)
    data = torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8)
    return data.to(device).view(dtype).view(shape)


def bits(tensor):
    flat = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, flat.view(-1).view(torch.uint8).numpy().tobytes()


def same(one, other):
    return {name: bits(t) for name, t in one.items()} == {n: bits(t) for n, t in other.items()}


def strided(pick, shape, dtype, device):
    """A view in any order of dimensions, with gaps, and the tensor that holds it."""
    order = pick.sample(range(len(shape)), len(shape))
    cuts = [(pick.choice([0, 0, 3]), pick.choice([1, 1, 1, 2])) for _ in shape]
    sizes = [cuts[dim][0] + shape[dim] * cuts[dim][1] for dim in order]
    base = noise(*sizes, dtype=dtype, device=device)
    view = base.permute([order.index(dim) for dim in range(len(shape))])
    return view[tuple(slice(first, None, step) for first, step in cuts)], base


def cut(pick, box, depth):
    """Boxes that tile one."""
    if not depth or not box:
        return [box]
    dim = pick.randrange(len(box))
    at = pick.randint(box[dim].start, box[dim].stop)
    halves = slice(box[dim].start, at), slice(at, box[dim].stop)
    return [b for half in halves for b in cut(pick, (*box[:dim], half, *box[dim + 1 :]), depth - 1)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_any_shards_with_any_strides_arrive_and_nothing_else_changes(
    link, transport, device, monkeypatch
):
    monkeypatch.setattr(reads, "_SCRATCH_BYTES", 1 << 16)
    pick, ends = random.Random(1), link(3, transport=transport)
    types = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
    sources, into, checks = [{}, {}, {}], {}, []
    for name in map(str, range(150)):
        shape = pick.sample([0, 1, 1, 2, 5, 5, 9, 9, 300], pick.randrange(4))
        dtype, everything = pick.choice(types), tuple(slice(0, size) for size in shape)
        whole = noise(*shape, dtype=dtype)
        for box in cut(pick, everything, pick.randrange(3)):
            view, _ = strided(pick, whole[box].shape, dtype, pick.choice([device, device, "cpu"]))
            view.copy_(whole[box])
            for source in pick.sample(sources, pick.randint(1, 2)):
                source.setdefault(name, []).append(Shard(view, shape, [s.start for s in box]))
        for box in cut(pick, everything, pick.randrange(3))[: pick.randint(1, 2)]:
            view, base = strided(
                pick, whole[box].shape, dtype, pick.choice([device, device, "cpu"])
            )
            into.setdefault(name, []).append(Shard(view, shape, [s.start for s in box]))
            expected = base.clone()
            expected.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(whole[box])
            checks.append((name, base, expected))
    ends.move(sources, into)
    assert [name for name, base, expected in checks if bits(base) != bits(expected)] == []


def test_every_type_keeps_its_bits_when_transposed(link):
    types = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    types = [dtype for dtype in types if "float" in str(dtype) or dtype == torch.bool]
    source = {str(dtype): noise(40, 50, dtype=dtype) for dtype in types}
    into = {name: noise(50, 40, dtype=tensor.dtype).T for name, tensor in source.items()}
    link().move(source, into)
    for name, tensor in source.items():
        word = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
        assert torch.equal(into[name].view(word), tensor.view(word)), name


def test_a_module_with_buffers_and_channels_last_weights(link):
    def model():
        return torch.nn.Sequential(torch.nn.Conv2d(30, 8, 3), torch.nn.BatchNorm2d(8))

    trained, served = model(), model().to(memory_format=torch.channels_last)
    trained(torch.randn(2, 30, 5, 5))
    link().move(trained.state_dict(), served.state_dict(keep_vars=True))
    assert same(trained.state_dict(), served.state_dict())


def test_sources_that_are_expanded_or_lazy_give_their_values(link):
    numbers = torch.randn(70, 90, dtype=torch.complex64)
    source = {"expanded": noise(90).expand(70, 90), "windows": noise(200).unfold(0, 100, 1)}
    source |= {"conjugate": numbers.conj(), "negative": numbers.conj().imag}
    with torch.inference_mode():
        into = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in source.items()}
    link().move(source, into)
    assert same(source, into)


def test_row_and_column_shards_of_two_ranks_reach_those_of_four(link):
    whole, ends = noise(64, 1024), link(2)
    for there, here, rank in [(0, 0, 1), (0, 1, 2), (1, 0, 3), (1, 1, 0), (-1, -1, 3)]:
        halves = [half.contiguous() for half in whole.chunk(2, there)]
        sources = [{"w": Shard.even(half, there, at, 2)} for at, half in enumerate(halves)]
        quarter = torch.zeros(whole.chunk(4, here)[rank].shape)
        ends.move(sources, {"w": Shard.even(quarter, here, rank, 4)})
        assert bits(quarter) == bits(whole.chunk(4, here)[rank])


def test_dtensors_are_their_shards(link):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
    from torch.distributed.tensor import Shard as Split
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    placements = {
        "rows": [Split(0), Split(0)],
        "columns": [Replicate(), Split(1)],
        "copies": [Replicate(), Replicate()],
        "grid": [Split(1), Split(0)],
        "strided": [_StridedShard(1, split_factor=5), Replicate()],
        "fsdp and tp": [_StridedShard(1, split_factor=2), Split(1)],
    }
    whole, ranks, ends = {name: torch.randn(5, 120) for name in placements}, [], link(4)

    def spread(tensors, mesh):
        return {
            name: distribute_tensor(tensor, mesh, placements[name], src_data_rank=None)
            for name, tensor in tensors.items()
        }

    for rank in range(4):
        torch.distributed.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        mesh = init_device_mesh("cpu", (2, 2))
        ranks.append(spread(whole, mesh))
        last = spread({name: torch.zeros(5, 120) for name in whole}, mesh)
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
        torch.distributed.destroy_process_group()
    into = {name: torch.zeros(5, 120) for name in whole}
    ends.move(ranks, into)
    assert same(whole, into)
    ends.move([whole] * 4, last)
    assert same(*({name: t.to_local() for name, t in state.items()} for state in (ranks[3], last)))
    with pytest.raises(spinlane.InputError, match="sum is a partial DTensor"):
        ends.senders[0].send({"sum": partial}, 1)


def test_tied_tensors_need_one_name_at_either_end_and_move_once(link):
    shared, ends = noise(300, 200), link()
    both, first = {"embed": shared, "head": shared.T}, {"embed": shared}
    for source, names in [(both, both), (first, both), (both, first), (both, {"head": 0})]:
        mine = torch.zeros(300, 200)
        ends.move(source, {name: mine if name == "embed" else mine.T for name in names})
        assert bits(mine) == bits(shared)
    untied = {"embed": torch.zeros(300, 200), "head": torch.zeros(200, 300)}
    ends.move(both, untied)
    assert same(both, untied)

    def traffic():
        return sum(ends.receiver.engine.metrics()["peers"][0]["bytes_by_path"].values())

    before = traffic()
    ends.move(both, {"embed": mine, "head": mine.T})
    assert traffic() - before == shared.nbytes


def test_views_of_a_fused_tensor_may_interleave_or_lie_within_it(link):
    fused, mine, ends = noise(50, 400), torch.zeros(50, 400), link()
    halves = {"gate": fused[:, :200].contiguous(), "up": fused[:, 200:].T.contiguous().T}
    ends.move(halves, {"gate": mine[:, :200], "up": mine[:, 200:]})
    assert bits(mine) == bits(fused)
    ends.move({"all": fused, "up": fused[:, 200:]}, {"all": mine.zero_(), "up": mine[:, 200:]})
    assert bits(mine) == bits(fused)


def mismatches():
    def zeros(*shape):
        return torch.zeros(shape or (4, 6))

    w, tied, flat = torch.ones(4, 6), zeros(), zeros(30)
    tie = "v and w share memory at this server, but not in the same way at the trainer"
    return [
        ({"w": w.bfloat16()}, {"w": zeros()}, r"w is bfloat16 \[4, 6\] at the trainer and float32"),
        ({"w": w.half()}, {"w": zeros().bfloat16()}, "w is float16 .* and bfloat16"),
        ({"w": w.int()}, {"w": zeros()}, "w is int32 .* and float32"),
        ({"w": w}, {"w": zeros(6, 4)}, r"\[4, 6\] at the trainer and float32 \[6, 4\] here"),
        ({"w": w}, {"w": zeros(24)}, r"float32 \[24\] here"),
        ({"w": zeros(0, 3)}, {"w": zeros(0, 4)}, r"\[0, 3\] at the trainer"),
        ({"w": w}, {"w": Shard.even(zeros(), 0, 1, 2)}, r"\[8, 6\] here"),
        ({"w": w}, {"v": zeros()}, "w is not at this server; v is not at the trainer"),
        ({"v": zeros(0)}, {"v": zeros(0), "w": zeros(0)}, "w is not at the trainer"),
        ({"v": zeros(0), "w": zeros(0)}, {"v": zeros(0)}, "w is not at this server"),
        ({f"n{n}": w.clone() for n in range(20)}, {}, "n7 is not at this server; and 12 more"),
        ({"w": Shard.even(w[:2], 0, 0, 2)}, {"w": zeros()}, r"trainer holds w\[2:4, 0:6\]"),
        ({"w": w}, {"w": zeros(6).expand(4, 6)}, "elements of w share memory"),
        ({"v": w, "w": w + 1}, {"v": tied, "w": tied}, tie),
        ({"v": w, "w": w.view(6, 4)}, {"v": tied, "w": tied.T}, tie),
        ({"v": w, "w": w}, {"v": flat[:24].view(4, 6), "w": flat[6:].view(4, 6)}, tie),
        ({"v": w, "w": w[0] + 1}, {"v": tied, "w": tied[3]}, tie),
    ]


def test_a_mismatch_is_named_at_both_ends_before_any_byte_moves(link):
    ends, good = link(), torch.zeros(3)
    ends.move({"good": torch.ones(3)}, {"good": good})
    for source, into, text in mismatches():
        with pytest.raises(MismatchError, match=text):
            ends.move({"good": torch.full((3,), 2.0)} | source, {"good": good} | into)
        with pytest.raises(MismatchError, match=text):
            ends.reports[0].check()
        assert not any(getattr(value, "tensor", value).any() for value in into.values())
        assert (ends.receiver.version, good.tolist()) == (1, [1, 1, 1])


def test_a_server_takes_a_subset_or_hands_the_rest_to_a_loader(link, monkeypatch):
    monkeypatch.setattr("spinlane.weights.receiver._BUCKET_BYTES", 1000)
    source = {str(n): noise(20, 10).T for n in range(9)} | {"empty": noise(0), "scalar": noise()}
    source["tied"], ends, into, loaded = source["0"], link(), {"0": torch.zeros(10, 20)}, {}
    ends.move(source, into, subset=True)
    assert bits(into["0"]) == bits(source["0"])
    ends.move(source, into | {"1": []}, rest=loaded.update)
    assert same(loaded, {name: t for name, t in source.items() if name not in "01"})
    with pytest.raises(MismatchError, match="no rank of the trainer holds half"):
        ends.move(source | {"half": Shard.even(noise(2), 0, 0, 2)}, into, rest=loaded.update)
    assert ends.receiver.version == 2
    with pytest.raises(spinlane.InputError, match="before it took every tensor"):
        ends.move(source, into, rest=next)
    assert ends.receiver.version is None


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore")
def test_a_value_whose_bytes_are_not_its_elements_is_refused_by_name(link):
    freed, ends = torch.ones(4), link()
    freed.untyped_storage().resize_(0)
    for value, text in [
        (torch.empty(3, device="meta"), "w is on the device meta"),
        (torch.eye(3).to_sparse(), "w is sparse"),
        (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "w is sparse or nested"),
        (torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "w is quantized"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (3,)), "w is a Wrapper"),
        (freed, "w has no memory"),
        (torch._efficientzerotensor(3), "w has no memory"),
        (Shard(torch.ones(3), [4], [2]), r"w: a shard of \[3\] at \[2\] does not lie within \[4\]"),
        (Shard(torch.ones(3), [4], [-1]), "does not lie within"),
        (Shard(torch.ones(3), [4, 4], [0, 0]), "does not lie within"),
        (None, "w is a NoneType"),
        ([torch.ones(3)], "w is a list"),
    ]:
        with pytest.raises((spinlane.InputError, TypeError), match=text):
            ends.senders[0].send({"w": value}, 1, timeout=0)
        with pytest.raises((spinlane.InputError, TypeError), match=text):
            ends.receiver.receive({"w": value}, timeout=0)
    with pytest.raises(spinlane.InputError, match="lazily conjugated"):
        ends.receiver.receive({"w": torch.ones(2, dtype=torch.complex64).conj()}, timeout=0)
    with pytest.raises(TypeError, match=r"model.state_dict\(\), not a Linear"):
        ends.receiver.receive(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_change_between_versions_are_followed(link, device):
    ends, source, into = link(), {"w": noise(40, 40, device=device)}, {}
    into["w"] = noise(40, 40, device=device)
    changes = [
        lambda: source["w"].copy_(noise(40, 40)),
        lambda: source["w"].t_(),
        lambda: into["w"].t_(),
        lambda: setattr(source["w"], "data", noise(40, 40, device=device)),
        lambda: setattr(into["w"], "data", noise(40, 40, device=device)),
    ]
    for change in changes:
        for _ in range(2):
            ends.move(source, into)
        change()
        ends.move(source, into)
        assert same(source, into)


def test_only_tensors_that_came_twice_running_are_held_and_release_frees_them(link):
    ends = link()

    def watched():
        state = {"w": noise(1000)}
        return state, weakref.ref(state["w"].untyped_storage())

    for times, is_held in [(1, False), (1, False), (1, False), (2, True)]:
        (source, sent), (into, filled) = watched(), watched()
        for _ in range(times):
            ends.move(source, into)
        del source, into
        assert (sent() is not None, filled() is not None) == (is_held, is_held)
    ends.senders[0].release()
    ends.receiver.release()
    assert (sent(), filled()) == (None, None)


@pytest.mark.parametrize("device", DEVICES)
def test_safetensors_are_sent_from_a_file_an_index_or_a_folder(link, tmp_path, device):
    import safetensors.torch

    first = {"odd": noise(3, dtype=torch.uint8), "w": noise(64, 512, dtype=torch.bfloat16)}
    second = {"fp8": noise(7, dtype=torch.float8_e4m3fn), "empty": noise(0, 2), "scalar": noise()}
    for name, state in {"a": first, "b": second, "consolidated": first | second}.items():
        safetensors.torch.save_file(state, tmp_path / f"{name}.safetensors", {"format": "pt"})
    with pytest.raises(spinlane.InputError, match="and in another file"):
        map_safetensors(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    files = dict.fromkeys(first, "a.safetensors") | dict.fromkeys(second, "b.safetensors")
    index.write_text(json.dumps({"weight_map": files}))
    ends, whole = link(), first | second
    for path in (str(tmp_path / "consolidated.safetensors"), index, tmp_path):
        into = {name: noise(*t.shape, dtype=t.dtype, device=device) for name, t in whole.items()}
        ends.move(path, into)
        assert same(whole, into)


def test_a_file_may_have_unaligned_tensors_and_a_bad_one_is_named(link, tmp_path):
    path, whole = tmp_path / "w.safetensors", noise(30, 40)

    def write(data=bits(whole)[2], **changes):  # noqa: B008
        entry = {"dtype": "F32", "shape": [30, 40], "data_offsets": [0, 4800], **changes}
        header = json.dumps({"w": entry}).encode().ljust(101)
        path.write_bytes(len(header).to_bytes(8, "little") + header + data)

    write()
    into = {"w": torch.zeros(40, 30).T}
    link().move(path, into)
    assert bits(into["w"]) == bits(whole)
    for spoil, text in [
        (lambda: write(b"short"), "cut short before the end of w"),
        (lambda: write(shape=[30, 39]), "do not fit its shape"),
        (lambda: write(data_offsets=[-8, 4792]), "do not fit its shape"),
        (lambda: write(dtype="F6_E2M3"), "the type F6_E2M3"),
        (lambda: torch.save(whole, path), "another format"),
        (lambda: path.write_bytes(b""), "empty file"),
        (path.unlink, "No such file"),
    ]:
        spoil()
        with pytest.raises(spinlane.InputError, match=f"w.safetensors as safetensors: .*{text}"):
            map_safetensors(path)
