import os
import socket

import pytest


def pytest_sessionstart():
    # Servers listen on every address, and the tests add links and slow them down.
    if len([name for _, name in socket.if_nameindex() if name != "lo"]) > 0:
        pytest.exit("run these tests in a network namespace of their own, as .ci/servers does", 2)


# For the tests that import vLLM, which reads them once.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
