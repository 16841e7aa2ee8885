"""CUDA tensors. Select them with -m gpu."""

import os
from pathlib import Path

import pytest
import torch
from conftest import PATIENCE_S, last_json, python, share

import spinlane
from spinlane import Plan

pytestmark = pytest.mark.gpu


def raw(tensor):
    return tensor.view(torch.uint8).cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_pages_of_tensors_move(pair, dtype, devices):
    source = torch.randn(300, 1024, device=devices[0]).to(dtype)
    target = torch.zeros(300, 1024, device=devices[1], dtype=dtype)
    pages = torch.randperm(300, device="cuda")
    torch.cuda.synchronize()
    shared, region = share(pair, target), pair.a.register(source)
    assert [region.gpu, shared.region.gpu] == [0 if name == "cuda" else None for name in devices]
    shared.remote.write(region, Plan.pages(source[0].nbytes, pages, range(300))).wait()
    assert torch.equal(raw(target), raw(source)[pages.cpu()])
    region.close(PATIENCE_S), shared.region.close(PATIENCE_S)


@pytest.mark.parametrize(
    ("allocator", "path"),
    [
        ("backend:native", "cuda-ipc"),
        ("expandable_segments:True", "cuda-ipc"),
        ("backend:cudaMallocAsync", "packed"),
    ],
)
def test_each_allocator_works_between_processes(allocator, path):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    done = python(Path(__file__).with_name("allocator_program.py"), env=environment)
    assert last_json(done) == {"paths": [path], "mooncake": 0}


def test_engine_memory_is_a_tensor_and_a_cuda_array_is_a_region(engine):
    region = engine.allocate(4096, gpu=0)
    tensor = torch.as_tensor(region[16:].view(), device="cuda").fill_(3)
    assert bytes(region[14:18]) == b"\0\0\3\3"
    assert engine.register(region[16:].view()).address == tensor.data_ptr()
    with engine.pool(1, 16, gpu=0).take() as buf:
        engine.myself().send(b"to the GPU")
        engine.receive(buf).wait(PATIENCE_S)
        assert bytes(buf) == b"to the GPU"


def test_layers_views_and_dlpack_objects_are_one_region(pair):
    source = torch.randn(3, 4, 256, device="cuda")
    layers = [torch.zeros(256, 4, device="cuda") for _ in range(3)]
    items = [layers[0].T, layers[1].untyped_storage(), torch.utils.dlpack.to_dlpack(layers[2])]
    shared, region = share(pair, items), pair.a.register(source)
    shared.remote.write(region).wait(PATIENCE_S)
    assert torch.equal(torch.stack(layers).flatten(), source.flatten())
    with pytest.raises(spinlane.InputError):
        pair.a.register([source, bytearray(8)])


def test_a_registered_tensor_cannot_be_resized_until_its_region_is_closed(engine):
    tensor = torch.full((1024,), 7, dtype=torch.uint8, device="cuda")
    with engine.register(tensor[512:]) as region:
        engine.register(tensor).close()
        for resize in [
            lambda: tensor.resize_(1 << 24),
            lambda: tensor.untyped_storage().resize_(0),
            lambda: torch.zeros(1 << 24, dtype=torch.uint8, device="cuda", out=tensor[:0]),
        ]:
            with pytest.raises(RuntimeError, match="not resizable"):
                resize()
        assert (region.address, bytes(region)) == (tensor.data_ptr() + 512, bytes([7]) * 512)
    assert tensor.untyped_storage().resize_(1 << 24).nbytes() == 1 << 24
