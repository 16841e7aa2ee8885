"""Freezes a prefill server just before a write, once a test has made the file `freeze`.

The write then goes out whatever the server has heard since, as one that was under way would.
"""

import os
import signal
from pathlib import Path

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def load():
    if os.environ.get("SPINLANE_TEST_DROP_HOOKS"):
        # As if no hook could be applied, which SGLang only logs.
        HookRegistry.apply_hooks = HookRegistry.reset
    if os.environ.get("SPINLANE_TEST_FOLDER"):
        HookRegistry.register(
            "sglang.srt.disaggregation.prefill.PrefillBootstrapQueue._init_kv_manager",
            set_breakpoint,
            HookType.BEFORE,
        )


def set_breakpoint(*_):
    from spinlane.sglang.grants import Lease

    folder, write = Path(os.environ["SPINLANE_TEST_FOLDER"]), Lease.write

    def frozen_first(lease, copies, timeout):
        if not (folder / "freeze").exists():
            return write(lease, copies, timeout)
        (folder / "freeze").unlink()
        planned = lease._plan(copies)
        lease._plan, lease.end = lambda *_: planned, lambda: True
        os.killpg(0, signal.SIGSTOP)
        try:
            write(lease, copies, timeout)
        finally:
            (folder / "late-write-ended").touch()

    Lease.write = frozen_first
