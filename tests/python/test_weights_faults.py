"""Many servers of spinlane.weights, and ends that die, freeze, come late or are interrupted."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import PATIENCE_S, ROOT, eventually

import spinlane
from spinlane.weights import MismatchError, Receiver, Sender, Shard


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as threads:
        yield threads


@contextlib.contextmanager
def program(*arguments):
    command = [sys.executable, ROOT / "tests/python/weights_program.py", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def filled(value, device="cpu"):
    return {
        name: torch.full((1 << 18,), float(value), device=device) for name in ("first", "second")
    }


def values(state):
    return torch.cat(list(state.values())).unique().tolist()


def heard_by(receiver):
    return receiver.engine.metrics()["peers"][0]["operations"].get("receive", 0)


def test_all_servers_are_served_at_once_and_a_misfit_fails_alone(threads):
    together = threading.Barrier(8, timeout=PATIENCE_S)

    def serve(address, rank):
        mine = torch.zeros(16, 128, dtype=torch.float32 if rank < 8 else torch.float64)
        with Receiver(address, name=f"rank {rank}") as receiver:
            state = {"w": Shard.even(mine, 1, rank % 8, 8)}
            receiver.receive(state, rest=lambda rest: (together.wait(), list(rest)))
        return mine

    whole = torch.randn(16, 1024)
    with Sender(servers=9) as sender:
        servers = [threads.submit(serve, sender.address.encode(), rank) for rank in range(9)]
        report = sender.send({"w": whole}, "step 1", timeout=PATIENCE_S)
    assert sorted(report.served) == [f"rank {rank}" for rank in range(8)]
    assert list(report.failed) == ["rank 8"] and isinstance(servers[8].exception(), MismatchError)
    assert torch.equal(torch.cat([server.result() for server in servers[:8]], 1), whole)


def test_a_server_that_dies_or_freezes_fails_only_itself(threads, caplog):
    into = filled(0)
    with (
        Sender(servers=3) as sender,
        Receiver(sender.address, name="good") as good,
        program("server", sender.address, "killed", "SIGKILL"),
        program("server", sender.address, "frozen", "SIGSTOP") as frozen,
    ):
        source, cancel = filled(1), threading.Event()
        sending = threads.submit(sender.send, source, 1, cancel=cancel)
        assert good.receive(into) == 1
        os.waitpid(frozen.pid, os.WUNTRACED)
        eventually(lambda: not sender._absent and len(sender._servers) == 2)
        cancel.set()
        report = sending.result()
        assert report.served == ["good"] and values(into) == [1]
        causes = {name: type(cause) for name, cause in report.failed.items()}
        assert causes == {"killed": spinlane.PeerFault, "frozen": spinlane.TimedOutError}
        assert "killed does not hold version 1" in caplog.text

        # The frozen one wakes to a trainer that has moved on, and must not finish with its bytes.
        for tensor in source.values():
            tensor.fill_(2)
        frozen.send_signal(signal.SIGCONT)
        assert frozen.stdout.read() == ""
        sending = threads.submit(sender.send, source, 2)
        assert good.receive(into) == 2
        assert (sending.result().served, list(sending.result().failed)) == (["good"], ["frozen"])

        with Receiver(sender.address, name="new") as new:
            sending = threads.submit(sender.send, source, 3)
            assert (new.receive(filled(0)), good.receive(into)) == (3, 3)
            assert (sorted(sending.result().served), sending.result().failed) == (
                ["good", "new"],
                {},
            )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_server_knows_that_a_dead_trainer_left_it_half_a_version(threads, device):
    into = filled(0, device)
    with program("trainer", "127.0.0.1:0", device) as trainer:
        address = trainer.stdout.readline().strip()
        with Receiver(address) as receiver:
            for version in range(1, 5):
                if device == "cuda":
                    # The version must land behind what the server has queued.
                    torch.cuda._sleep(200_000_000)
                    into["first"].fill_(-1)
                assert (receiver.receive(into), values(into)) == (version, [version])

            def die_first(rest):
                assert receiver.version is None
                trainer.kill()
                trainer.wait()
                list(rest)

            with pytest.raises((spinlane.Fault, spinlane.PeerError)):
                receiver.receive({"first": into["first"]}, rest=die_first, device=device)
            assert (receiver.version, values(into)) == (None, [4, 5])
            with pytest.raises(spinlane.PeerFault):
                receiver.receive(into)
            with Sender(address) as restarted:
                sending = threads.submit(restarted.send, filled(9), 9)
                assert (receiver.receive(into), values(into)) == (9, [9])
                sending.result().check()


def test_nothing_lands_after_ctrl_c_with_the_trainer_frozen_in_mid_version():
    into = filled(0)
    with (
        program("trainer", "127.0.0.1:0") as trainer,
        Receiver(trainer.stdout.readline().strip(), transport="tcp") as receiver,
    ):
        for _ in range(2):
            receiver.receive(into)
        eventually(lambda: receiver._hear() or all(r.offer for r in receiver._ranks.values()))
        trainer.send_signal(signal.SIGSTOP)
        os.waitpid(trainer.pid, os.WUNTRACED)

        def interrupt():
            eventually(lambda: receiver.version is None)
            os.kill(os.getpid(), signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            receiver.receive(into)
        assert receiver.version is None
        trainer.send_signal(signal.SIGCONT)
        # The trainer has answered the old reads by the time that it has served the next.
        assert receiver.receive(filled(0)) == 4
        assert values(into) == [2]


def test_a_wait_that_runs_out_changes_nothing_at_either_end(threads):
    into = filled(0)
    with Sender(servers=2) as sender, Receiver(sender.address, name="late") as receiver:
        while "late" not in (report := sender.send(filled(1), 1, timeout=0.05)).failed:
            pass
        assert report.served == [] and isinstance(report.failed["late"], spinlane.TimedOutError)
        # Its offer, and the word that this has expired.
        rank = receiver._ranks[sender.address]
        eventually(lambda: rank.hear() or heard_by(receiver) == 2)
        with pytest.raises(spinlane.TimedOutError, match="no version within"):
            receiver.receive(into, timeout=0.01)
        sending = threads.submit(sender.send, filled(2), 2)

        def poll():
            with contextlib.suppress(spinlane.TimedOutError):
                return receiver.receive(into, timeout=0)

        assert (eventually(poll), values(into), sending.result().served) == (2, [2], ["late"])
        with pytest.raises(spinlane.TimedOutError):
            receiver.receive(into, timeout=0)
        assert receiver.version == 2
    with Sender(servers=2) as sender:
        assert list(sender.send(into, 1, timeout=0).failed) == [
            "absent server 1",
            "absent server 2",
        ]


def test_a_sender_is_reached_at_what_it_advertises():
    with Sender(advertise="localhost") as sender, Receiver(sender.address) as receiver:
        assert sender.address.startswith("localhost:") and len(receiver.engine.peers()) == 1


def test_ranks_that_send_different_versions_are_refused(threads):
    into = filled(0)
    with Sender() as a, Sender() as b, Receiver([a.address, b.address]) as receiver:
        sending = [
            threads.submit(sender.send, {name: torch.ones(1 << 18)}, version)
            for sender, name, version in [(a, "first", 1), (b, "second", 2)]
        ]
        with pytest.raises(MismatchError, match="send versions 1, 2"):
            receiver.receive(into)
        assert [each.result().served for each in sending] == [[], []] and values(into) == [0]


def test_a_rank_that_is_lost_does_not_leave_the_others_waiting(threads):
    with Sender() as a, Sender() as b, Receiver([a.address, b.address], name="s") as receiver:
        sending = threads.submit(a.send, filled(1), 1)
        eventually(lambda: receiver._hear() or receiver._ranks[a.address].offer)
        b.close()
        with pytest.raises(spinlane.PeerFault):
            receiver.receive(filled(0))
        assert list(sending.result().failed) == ["s"]
