"""What becomes of vLLM's own Mooncake connectors under the launcher."""

import os
import subprocess
import sys


def test_the_launcher_replaces_mooncakes_connectors_or_stops_them():
    program = """
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.transfer import te
from vllm.plugins import load_general_plugins
from mooncake.engine import TransferEngine
from types import SimpleNamespace

load_general_plugins()
for name in ("MooncakeConnector", "MooncakePullConnector"):
    assert KVConnectorFactory.get_connector_class_by_name(name).__name__ == "SpinlaneConnector"
backend = te.TransferEngineBackend(
    engine_cls=TransferEngine, hostname="127.0.0.1", protocol="tcp", device_name=""
)
backend.register_regions([SimpleNamespace(base_addr=0, length=0)]
)
"""
    command = [sys.executable, "-m", "spinlane.mooncake", "-c", program]
    env = os.environ | {"VLLM_PLUGINS": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert '"kv_connector": "SpinlaneConnector"' in done.stderr.splitlines()[-1], done.stderr
