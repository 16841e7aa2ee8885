import os
import socket
import sys
from pathlib import Path

import pytest


def pytest_sessionstart():
    # Servers listen on every address, and the tests add links and slow them down.
    if len([name for _, name in socket.if_nameindex() if name != "lo"]) > 0:
        pytest.exit("run these tests in a network namespace of their own, as .ci/servers does", 2)


# For the tests that import a server, which reads them once.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
sys.path.append(str(Path(__file__).with_name("sglang_shims")))
