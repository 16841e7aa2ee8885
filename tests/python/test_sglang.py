"""What of the SGLang plugin needs no SGLang. The rest is in tests/servers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import last_json, python

from spinlane.sglang import _with_mooncake
from spinlane.sglang.memory import Memory, Segments

PROGRAM = Path(__file__).with_name("sglang_program.py")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_data_path(transport):
    assert last_json(python(PROGRAM, "cpu", transport, "32"))["regions"] == 1


@pytest.mark.gpu
def test_the_data_path_between_cuda_caches():
    figures = last_json(python(PROGRAM, "cuda", "shm", "4096"))
    assert (figures["regions"], figures["paths"]) == (2, ["cuda-ipc", "packed"])


def test_a_piece_lies_within_one_buffer_or_those_that_overlap():
    segments = Segments([(300, 10), (100, 50), (120, 80), (130, 5), (200, 10)])
    assert segments.spans == [(100, 100), (200, 10), (300, 10)]
    pieces = [(110, 90), (305, 5), (99, 1), (195, 10), (250, 1), (305, 2**64 - 1), (2**64 - 1, 2)]
    fits, offsets = segments.locate(*np.array(pieces, np.uint64).T)
    assert fits.tolist() == [True, True, False, False, False, False, False]
    assert offsets[fits].tolist() == [10, 115]


def test_unregistering_a_buffer_keeps_those_that_came_with_it(engine):
    memory, buffers = Memory(engine), np.zeros((3, 64), np.uint8)
    spans = [(row.ctypes.data, 32) for row in buffers]
    memory.register(spans)
    memory.unregister([spans[1][0]])
    assert [segments.spans for _, segments in memory.regions] == [[spans[0], spans[2]]]


def test_the_backend_is_named_in_either_form():
    flag = "--disaggregation-transfer-backend"
    assert _with_mooncake([flag, "spinlane", "spinlane"]) == [flag, "mooncake", "spinlane"]
    assert _with_mooncake([f"{flag}=spinlane"]) == [f"{flag}=mooncake"]


def test_an_sglang_that_has_not_asked_is_left_alone():
    python(
        "-c",
        "import os, sys, spinlane.sglang; before = dict(os.environ), sys.path[:]; "
        "spinlane.sglang.load(); assert before == (dict(os.environ), sys.path); "
        "assert 'sglang' not in sys.modules",
    )


@pytest.mark.parametrize(
    ("program", "settings", "text"),
    [
        ("", {"SGLANG_MOONCAKE_TRANSFER_ENGINE": "tent"}, "goes round spinlane"),
        (
            "__name__ = 'sglang.srt.disaggregation.mooncake.conn'; import mooncake.engine as m\n"
            "try: m.TransferEngine().register_memory(0, 0)\nexcept Exception: pass",
            {},
            "plugin has not taken",
        ),
        ("import spinlane.sglang as s; s._backend()", {}, "it lacks what the plugin needs"),
    ],
)
def test_an_unsafe_start_is_refused(program, settings, text):
    command = [sys.executable, "-m", "spinlane.mooncake", "-c", program]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 1 and text in done.stderr


def test_the_launcher_adds_the_plugin_to_a_list_of_allowed_ones():
    program = "import os; print(os.environ['SGLANG_PLUGINS'])"
    done = python(
        "-m", "spinlane.mooncake", "-c", program, env=os.environ | {"SGLANG_PLUGINS": "a"}
    )
    assert done.stdout == "a,spinlane\n"
