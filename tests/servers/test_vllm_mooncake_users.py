"""LMCache and checkpoint-engine, which live beside vLLM, on the drop-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT


@pytest.mark.ci
def test_their_own_mooncake_code_runs():
    program = Path(__file__).with_name("mooncake_users_program.py")
    path = [str(ROOT / ".cache/servers/mooncake-users"), os.environ.get("PYTHONPATH")]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "LMCACHE_TRACK_USAGE": "false"}
    command = [sys.executable, "-m", "spinlane.mooncake", program]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.endswith("passed on spinlane.mooncake\n"), done.stdout + done.stderr
    assert "use transport tcp" in done.stderr and "use transport shm" in done.stderr
