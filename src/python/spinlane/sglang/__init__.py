"""A plugin for unpatched SGLang: its Mooncake backend on spinlane, with a grant for each request.

It acts only under `python -m spinlane.mooncake`, or with
`--disaggregation-transfer-backend spinlane`. SGLang keeps deciding which bytes go where. The plugin
carries them and the servers' messages, and decides when pages are free.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

from ..mooncake import _launcher
from ..nixl import _loader

_FLAG = "--disaggregation-transfer-backend"
_GET_CLASS = "sglang.srt.disaggregation.utils.get_kv_class"
_START_ENGINE = (
    "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
    ".maybe_init_shared_mooncake_transfer_engine"
)
_SAFE_WAY = (
    "Install the SGLang release that spinlane's docs/serving.md names, "
    "or serve without --disaggregation-mode"
)


def refuse(cause: str, remedy: str = _SAFE_WAY) -> NoReturn:
    """Stops the start. SGLang would only log an ordinary exception, and go on unprotected."""
    raise SystemExit(f"spinlane refuses to start SGLang: {cause}. {remedy}.")


def load() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    if os.environ.get("SGLANG_DISAGGREGATION_NIXL_BACKEND") == _loader.NAME:
        refuse(*_loader.SGLANG_REFUSAL)
    is_named = _with_mooncake(sys.argv) != sys.argv
    if not is_named and not _launcher.is_active():
        return
    # What else SGLang wants of Mooncake gets the drop-in, which also notices a missing plugin.
    _launcher.activate()
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_GET_CLASS, _get_class, HookType.AROUND)
    HookRegistry.register(_START_ENGINE, _start_engine, HookType.AROUND)
    if is_named:
        HookRegistry.register("sglang.srt.server_args.prepare_server_args", _parse, HookType.AROUND)


def refuse_own_backend() -> None:
    """Refuses a call of the drop-in by SGLang's own KV manager, which would never revoke."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("sglang.srt.disaggregation.mooncake"):
            refuse(
                "spinlane's plugin has not taken its Mooncake backend over, so an aborted request "
                "could write into the next one's pages. The log above says if the plugin failed",
                f"Check that spinlane is installed in SGLang's own environment. {_SAFE_WAY}",
            )


def _with_mooncake(arguments: Sequence[str]) -> list[str]:
    """SGLang's backends are a closed set, so ours goes by the name of the one that it replaces."""
    return [
        word.removesuffix("spinlane") + "mooncake"
        if f"{_FLAG}=spinlane" in (word, f"{before}={word}")
        else word
        for before, word in itertools.pairwise(["", *arguments])
    ]


def _parse(original: Callable[[list[str]], object], argv: list[str]) -> object:
    return original(_with_mooncake(argv))


def _backend() -> ModuleType:
    try:
        from . import backend
    except (ImportError, AttributeError) as error:
        refuse(f"it lacks what the plugin needs: {error}")
    return backend


def _get_class(original: Callable[[Any, Any], type], transfer_backend: Any, class_type: Any) -> Any:
    theirs = original(transfer_backend, class_type)
    is_ours = class_type.value in ("manager", "sender", "receiver")
    if transfer_backend.value == "mooncake" and is_ours:
        return getattr(_backend(), class_type.value.title())
    return theirs


def _start_engine(original: Callable[..., None], **arguments: object) -> None:
    """Runs in each scheduler before the model is loaded."""
    from sglang.srt.runtime_context import get_disagg, get_exec, get_memory

    settings = get_disagg()
    if settings.disaggregation_mode == "null":
        return original(**arguments)
    if (backend := settings.disaggregation_transfer_backend) != "mooncake":
        logging.getLogger("spinlane").warning("the backend %s does not use spinlane", backend)
        return original(**arguments)
    _prepare()
    if (
        get_memory().hicache_storage_backend == "mooncake"
        or settings.language_only
        or get_exec().moe.elastic_ep_backend is not None
    ):
        original(**arguments)


def _prepare() -> None:
    from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
    from sglang.srt.environ import envs

    if get_kv_class(TransferBackend.MOONCAKE, KVClassType.MANAGER) is not _backend().Manager:
        refuse(f"the hook on {_GET_CLASS} has no effect")
    if envs.SGLANG_DISAGG_STAGING_BUFFER.get():
        refuse(
            "SGLANG_DISAGG_STAGING_BUFFER sends messages that the secret does not authenticate",
            "Unset it: spinlane writes slices of heads straight into their pages",
        )
    # Decode then holds a failed request's pages until the manager says so, with no deadline.
    envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE.set(True)
    envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.set(math.inf)
