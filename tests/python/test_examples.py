import socket

import pytest
from conftest import ROOT, last_json, python

SERVING = ROOT / "examples/disaggregated_serving.py"
CASES = [
    ("cpu", "shm"),
    ("cpu", "tcp"),
    pytest.param("cuda", "shm", marks=pytest.mark.gpu),
    pytest.param("cuda", "tcp", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "transport"), CASES)
def test_tokens_from_a_transferred_cache_equal_those_of_one_process(device, transport):
    model = "random" if device == "cuda" else "distilbert/distilgpt2"
    options = [f"--model={model}", f"--device={device}", f"--transport={transport}", "--tokens=8"]
    done = python(SERVING, *options)
    assert last_json(done) == {
        "transport": transport,
        "path": "cuda-ipc" if (device, transport) == ("cuda", "shm") else "packed",
        "prompts": 20,
        "equal": 20,
        "aborted": 7,
        "late_writes_refused": 7 * 5,
    }
    # Equal nonsense would pass the check above.
    assert device == "cuda" or "found a huge hole in the hull." in done.stdout


@pytest.mark.parametrize(("device", "transport"), CASES)
def test_torchrun_workers_get_the_trainers_weights(device, transport):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node=3", f"--master-port={port}"]
    example = [ROOT / "examples/weight_update.py", f"--device={device}", f"--transport={transport}"]
    done = python("-m", *torchrun, "--master-addr=127.0.0.1", *example)
    assert last_json(done) == {"workers": 2, "verified": True}


@pytest.mark.parametrize(("memory", "path"), [("engine", "mapped"), ("caller", "packed")])
def test_the_benchmark_verifies_what_it_moved(memory, path):
    figures = last_json(
        python(ROOT / "examples/kv_bench.py", f"--memory={memory}", "--total-mib=4")
    )
    assert (figures["path"], figures["verified"]) == (path, True)


def test_the_first_program_of_the_manual_runs():
    program = (ROOT / "docs/python.md").read_text().split("```python")[1].split("```")[0]
    assert python("-c", program).stdout == "b'request 42' True\n"
