"""Lets a test freeze a vLLM server at an exact point, by making a file in the server's folder.

With SPINLANE_TEST_NO_REVOCATION=1, decode gives blocks back and leaves their grants alive. The
tests of a late write must then fail.
"""

import os
import signal
import time
from pathlib import Path


def install():
    if not (folder := os.environ.get("SPINLANE_TEST_FOLDER")):
        return
    from spinlane.serving.receiver import Receiver
    from spinlane.serving.sender import Sender
    from spinlane.vllm.worker import WorkerSide

    def stop_at(point):
        try:
            Path(folder, f"freeze-at-{point}").unlink()
        except FileNotFoundError:
            return False
        os.killpg(0, signal.SIGSTOP)
        return True

    def write_parts(self, lent, *arguments, original=Sender._write_parts):
        stopped = stop_at("write")
        original(self, lent, *arguments)
        if stopped:
            # The write runs its course before prefill hears that decode has given up.
            while not all(token.done() for token, *_ in lent.transfer.writes):
                time.sleep(0.001)
            Path(folder, "late-write-ended").touch()

    def layer_computed(self, name, original=WorkerSide.layer_computed):
        if ".layers.1." in name:
            stop_at("compute")
        original(self, name)

    Sender._write_parts, WorkerSide.layer_computed = write_parts, layer_computed

    if os.environ.get("SPINLANE_TEST_NO_REVOCATION"):
        alive = []

        def end(self, state, *arguments, original=Receiver._end):
            alive.extend(state.grants)
            state.grants.clear()
            original(self, state, *arguments)

        Receiver._end = end
