"""Putting the drop-in in Mooncake's place, for this process and for those that it starts."""

import os
import sys
from pathlib import Path

_FOLDER = str(Path(__file__).with_name("_path"))


def is_active() -> bool:
    return _FOLDER in sys.path


def activate() -> None:
    if os.environ.get("SGLANG_MOONCAKE_TRANSFER_ENGINE") == "tent":
        raise SystemExit(
            "SGLANG_MOONCAKE_TRANSFER_ENGINE=tent goes round spinlane, and an aborted request "
            "could write into the next one's pages. Unset it."
        )
    if is_active():
        return
    sys.path.insert(0, _FOLDER)
    # Through the environment it reaches every descendant, however that is started.
    folders = [_FOLDER, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Each lists the only plugins that may load. An empty one means all to SGLang, and none to vLLM.
    if os.environ.get("SGLANG_PLUGINS"):
        os.environ["SGLANG_PLUGINS"] += ",spinlane"
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += ",spinlane"
