"""What programs rely on. It passes on Mooncake itself, and under python -m spinlane.mooncake.

Mooncake listens on every interface, so run it on Mooncake only in a network namespace.
"""

import multiprocessing
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode

LAYERS, PAGES, PAGE = 4, 64, 1024


def start():
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    return engine, f"127.0.0.1:{engine.get_rpc_port()}"


def target(pipe):
    """Makes whichever call it is sent, and answers with the result and its memory."""
    (engine, name), cache = start(), np.zeros((LAYERS + 1, PAGES, PAGE), np.uint8)
    pipe.send((name, [layer.ctypes.data for layer in cache]))
    while call := pipe.recv():
        pipe.send((getattr(engine, call[0])(*call[1:]), cache))
    os._exit(0)


def check_registration(engine):
    memory = np.zeros(1 << 16, np.uint8)
    at = memory.ctypes.data
    assert engine.register_memory(at, 8192) == 0
    assert engine.register_memory(at, 8192) == -7
    assert engine.register_memory(at + 8191, 10) == -7
    assert engine.register_memory(at + 20000, 0) == -1
    assert engine.batch_register_memory([at + 8192, at + 10], [10, 10]) == -7
    assert engine.batch_register_memory([at + 9000, at + 9005], [10, 10]) == -7
    assert engine.batch_register_memory([at + 8192, at + 9000], [10, 10], location="*") == 0
    assert engine.batch_register_memory([], []) == 0
    assert engine.unregister_memory(at + 1) == -3
    assert engine.batch_unregister_memory([at + 1, at + 8192]) == -3
    assert engine.unregister_memory(at + 8192) == -3
    assert engine.batch_unregister_memory([at, at + 9000]) == 0


def check_other_methods(engine, name):
    """Against the engine itself."""
    source, target = (engine.allocate_managed_buffer(PAGE) for _ in range(2))

    def notified():
        notify = TransferNotify("request", "done")
        return engine.transfer_sync(name, source, target, PAGE, TransferOpcode.Write, notify)

    def awaited():
        batch = engine.batch_transfer_async_read(name, [target], [source], [PAGE])
        return engine.get_batch_transfer_status([batch])

    def polled():
        batch = engine.transfer_submit_write(name, source, target, PAGE)
        while (status := engine.transfer_check_status(batch)) == 0:
            pass
        return status - 1

    def unregistered():
        memory = np.frombuffer(engine.read_bytes_from_buffer(source, PAGE), np.uint8)
        return engine.transfer_sync_write(name, memory.ctypes.data, target, PAGE)

    for way in notified, awaited, polled, unregistered:
        assert engine.write_bytes_to_buffer(source, data := os.urandom(PAGE), PAGE) == 0
        assert way() == 0
        assert engine.read_bytes_from_buffer(target, PAGE) == data, way
    assert [(it.name, it.msg) for it in engine.get_notifies()] == [("request", "done")]
    assert engine.free_managed_buffer(source, PAGE) == engine.warmup_efa_segment(name) == 0


def main():
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    context.Process(target=target, args=(far_end,), daemon=True).start()
    far_end.close()

    def there(*call):
        pipe.send(call)
        status, memory = pipe.recv()
        assert status == 0
        return memory

    engine, own_name = start()
    check_registration(engine)
    random = np.random.default_rng(1)
    cache = random.integers(1, 256, (LAYERS, PAGES, PAGE), np.uint8)
    ours, sizes = [layer.ctypes.data for layer in cache], [PAGES * PAGE] * LAYERS
    peer, theirs = pipe.recv()
    assert engine.batch_register_memory(ours, sizes) == 0
    there("batch_register_memory", theirs[:LAYERS], sizes)
    assert engine.send_probe(peer) == 0

    # Each call spans every layer, and several threads call at once.
    shuffled = random.permutation(PAGES)

    def move(call, pages):
        local = [base + page * PAGE for page in pages for base in ours]
        remote = [base + int(shuffled[page]) * PAGE for page in pages for base in theirs[:LAYERS]]
        return call(peer, local, remote, [PAGE] * len(local))

    with ThreadPoolExecutor(8) as threads:
        parts = [range(first, PAGES, 16) for first in range(16)]
        assert not any(threads.map(move, [engine.batch_transfer_sync_write] * 16, parts))
        original = cache.copy()
        assert np.array_equal(there("send_probe", own_name)[:LAYERS, shuffled], original)
        cache[:] = 0
        assert not any(threads.map(move, [engine.batch_transfer_sync_read] * 16, parts))
        assert np.array_equal(cache, original)

    assert engine.transfer_sync_write(peer, ours[0], theirs[0], 0) == 0
    assert engine.batch_transfer_sync_write(peer, [], [], []) == 0
    assert engine.batch_transfer_sync_write(peer, ours[:2], theirs[:1], [1]) == -1
    assert engine.transfer_sync_write(peer, ours[0], theirs[LAYERS] - 1, 2) == -1
    assert engine.transfer_sync_write(own_name, ours[0], ours[1], 10) == 0
    assert np.array_equal(cache[1, 0, :10], cache[0, 0, :10])

    # The peer registers more, and then less.
    spare = theirs[LAYERS]
    assert engine.transfer_sync_write(peer, ours[0], spare, 10) == -1
    assert not there("register_memory", spare, 100)[LAYERS].any()
    assert engine.transfer_sync_write(peer, ours[0], spare, 10) == 0
    assert engine.transfer_sync_read(peer, ours[2], spare, 10) == 0
    assert np.array_equal(cache[2, 0, :10], cache[0, 0, :10])
    there("unregister_memory", spare)
    assert engine.transfer_sync_write(peer, ours[0], spare + 10, 10) == -1
    assert not there("send_probe", own_name)[LAYERS, 0, 10:].any()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert engine.send_probe(nobody) == -102
        assert engine.transfer_sync_write(nobody, ours[0], theirs[0], 1) == -1
    check_other_methods(engine, own_name)
    pipe.send(None)
    print("passed on", TransferEngine.__module__, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
