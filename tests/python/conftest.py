import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import spinlane

ROOT = Path(__file__).parents[2]
PATIENCE_S = 60

# A shell starts a background job with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def connected(transport, **settings):
    """Two engines of this process: `a` reaches `b` through the peer `to_b`, and so on."""
    with (
        spinlane.Engine(transport=transport, **settings) as a,
        spinlane.Engine(transport=transport, listen="127.0.0.1:0") as b,
    ):
        yield SimpleNamespace(a=a, b=b, to_b=a.connect(b.address), to_a=b.accept(PATIENCE_S))


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    yield from connected(request.param)


@pytest.fixture
def engine():
    with spinlane.Engine() as engine:
        yield engine


def share(pair, memory, rights="rw"):
    """Registers memory with `b`, and grants it to `a`."""
    region = pair.b.register(memory)
    grant = pair.to_a.grant(region, rights)
    return SimpleNamespace(region=region, grant=grant, remote=pair.to_b.remote(grant.descriptor))


def eventually(look):
    """What `look` gives, once that is true."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return found


def run(*command, **options):
    """Runs a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=270, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1])
