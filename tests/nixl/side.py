"""An agent with one pool of pages. As a program it is the other end of a test, which can freeze it.

It takes Python expressions on its input, and answers with their values.
"""

import os
import pickle
import sys
import time
import uuid
from importlib import import_module

import numpy as np

# `make test-nixl` names each release's.
PACKAGE = os.environ.get("SPINLANE_TEST_NIXL", "nixl_cu12")
PAGE = 4096
PATIENCE_S = 60


def eventually(look):
    """What `look` gives, once that is true."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return found


class Side:
    def __init__(self, pages=256, layers=1, device="cpu", telemetry=True, **settings):
        api = import_module(f"{PACKAGE}._api")
        self.name = str(uuid.uuid4())
        locked = api.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW
        config = api.nixl_agent_config(backends=[], capture_telemetry=telemetry, sync_mode=locked)
        self.agent = api.nixl_agent(self.name, config)
        self.agent.create_backend("SPINLANE", settings)
        random = np.random.default_rng()
        self.pool = random.integers(1, 2**63, (pages, PAGE // 8), dtype=np.int64).view(np.uint8)
        self.address, self.kind = self.pool.ctypes.data, "DRAM"
        if device == "cuda":
            import torch

            self.pool = torch.from_numpy(self.pool).cuda()
            self.address, self.kind = self.pool.data_ptr(), "VRAM"
        self.pages, self.layers, self.heard = pages, layers, []
        self.register()

    def register(self):
        length = self.pages // self.layers * PAGE
        layers = [(self.address + i * length, length, 0, "") for i in range(self.layers)]
        self.registered = self.agent.register_memory(layers, self.kind)

    def deregister(self):
        self.agent.deregister_memory(self.registered)

    def card(self):
        return self.agent.get_agent_metadata(), self.address, self.pages, self.kind

    def meet(self, card=None):
        """Prepares lists of its own pages and the other's. With no card, that is itself."""
        metadata, *theirs = card or self.card()
        self.other = self.agent.add_remote_agent(metadata) if card else self.name
        self.near = self._prepare("NIXL_INIT_AGENT", self.address, self.pages, self.kind)
        self.far = self._prepare(self.other, *theirs)

    def _prepare(self, owner, address, pages, kind):
        rows = np.array([(address + i * PAGE, PAGE, 0) for i in range(pages)], dtype=np.uint64)
        return self.agent.prep_xfer_dlist(owner, rows, kind)

    def make(self, operation, near, far, notification=b""):
        near, far = (np.asarray(pages, dtype=np.int32) for pages in (near, far))
        return self.agent.make_prepped_xfer(operation, self.near, near, self.far, far, notification)

    def start(self, *arguments):
        handle = self.make(*arguments)
        self.agent.transfer(handle)
        return handle

    def finish(self, handle):
        eventually(lambda: self.agent.check_xfer_state(handle) == "DONE")

    def has_failed(self, handle):
        try:
            assert self.agent.check_xfer_state(handle) == "PROC"
        except import_module(f"{PACKAGE}._bindings").nixlNotFoundError:
            return True

    def move(self, *arguments):
        self.finish(self.start(*arguments))

    def hear(self, count):
        """The next notifications, each with its sender."""

        def has_them():
            news = self.agent.get_new_notifs()
            self.heard += [(sender, each) for sender in news for each in news[sender]]
            return len(self.heard) >= count

        eventually(has_them)
        taken, self.heard = self.heard[:count], self.heard[count:]
        return taken

    def bytes(self):
        return self.pool.copy() if self.kind == "DRAM" else self.pool.cpu().numpy()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    side = Side(**eval(sys.argv[1]))
    for line in sys.stdin:
        pickle.dump(eval(line), answers)
        answers.flush()
