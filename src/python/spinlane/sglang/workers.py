"""SGLang's transfer workers, a few for each decode server. Any thread may use them.

SGLang has four for all, and a write blocks its worker. One frozen server would soon hold them all.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sglang.srt.disaggregation.common.utils import FastQueue, bind_thread_to_device, run_on_device

from .. import Peer

# While one writes, the other can make its plan.
_WORKERS = 2


class Workers:
    def __init__(self, work: Callable[[FastQueue, ThreadPoolExecutor], None], gpu: int) -> None:
        """`work` serves a queue until it takes None from it."""
        self._work, self._gpu = work, gpu
        self._queues: dict[tuple[frozenset[Peer], int], FastQueue] = {}
        self._lock = threading.Lock()

    def put(self, peers: frozenset[Peer], chunk: Any) -> None:
        """Queues a chunk for these decode ranks. The chunks of one request stay in order."""
        # The rooms of one data-parallel rank all leave the same remainder.
        key = peers, hash(str(chunk.room)) % _WORKERS
        with self._lock:
            if key not in self._queues:
                queue = self._queues[key] = FastQueue()
                threading.Thread(target=self._run, args=[queue], daemon=True).start()
            self._queues[key].put(chunk)

    def stop(self, peer: Peer | None = None) -> None:
        """Ends the workers for this decode rank, or all, once they have emptied their queues."""
        with self._lock:
            for key in [key for key in self._queues if peer is None or peer in key[0]]:
                self._queues.pop(key).put(None)

    def _run(self, queue: FastQueue) -> None:
        with ThreadPoolExecutor(_WORKERS, "", bind_thread_to_device, (self._gpu,)) as executor:
            run_on_device(self._gpu, self._work, queue, executor)
