"""Putting the back end into a NIXL that it fits, and keeping it from callers that are unsafe."""

import ctypes
import functools
import logging
import platform
import re
import sys
import traceback
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import ConfigError
from .._native import nixl_calls, start_log

NAME = "SPINLANE"

# NIXL checks nothing but a number that never changes, so a field or a method that has moved would
# corrupt memory. `make test-nixl` runs the tests on each of these.
TESTED_RELEASES = tuple(
    f"{package}=={version}"
    for package in ("nixl-cu12", "nixl-cu13")
    for version in ("1.3.2", "1.4.0", "1.4.1", "1.5.0", "1.5.1", "1.5.2")
)

SGLANG_REFUSAL = (
    "SGLang's NIXL mode reuses a failed request's pages while a write may still land in them",
    "Use --disaggregation-transfer-backend spinlane, which revokes them first",
)

# These have the other side write, and reuse the memory after a timeout. No back end hears of that.
_UNSAFE_CALLERS = {
    "sglang.srt.disaggregation.": SGLANG_REFUSAL,
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_": (
        "vLLM's NixlPushConnector reuses a failed request's blocks while a write may still land",
        'Use "kv_connector": "NixlConnector" or "SpinlaneConnector"',
    ),
    "vllm.v1.kv_offload.tiering.p2p.": (
        "vLLM's p2p tier reuses a failed load's blocks while a write may still land in them",
        "Give that tier another back end",
    ),
}

_PLUGIN = Path(__file__).with_name("libplugin_SPINLANE.so")
_GET_MANAGER = "_ZN17nixlPluginManager11getInstanceEv"
_ADD_PLUGIN = (
    "_ZN17nixlPluginManager27registerBackendStaticPluginERKNSt7__cxx1112basic_stringIcSt11char_"
    "traitsIcESaIcEEEPFP17nixlBackendPluginvE"
)


def install(package: str = "nixl") -> None:
    """Imports NIXL, and gives the back end to the agents that this process makes from now on.

    `package` may also be "nixl_cu12" or "nixl_cu13". It raises ConfigError for a release that has
    not been tested.
    """
    if refusal := _install(import_module(f"{package}._api")):
        raise ConfigError(refusal)


def offer(api: ModuleType) -> None:
    """As `install`, but a refusal is raised only once an agent asks for the back end."""
    if refusal := _install(api):
        logging.getLogger("spinlane").warning("%s", refusal)


@functools.cache
def _install(api: ModuleType) -> str | None:
    # What is mapped counts: the linker takes any library of that name that is already there.
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    libraries = set(map(Path, re.findall(r"(?m) (/.*/libnixl\.so[.\d]*)$", maps)))
    cause = _obstacle(libraries)
    refusal = cause and f"the NIXL back end {NAME} does not load: {cause}"
    _guard(api.nixl_agent, refusal)
    if not refusal:
        start_log()
        for library in libraries:
            _add_to(library)
    return refusal


def _obstacle(libraries: set[Path]) -> str | None:
    if not _PLUGIN.exists():
        return "spinlane was built without a C++ compiler; install g++, and then spinlane again"
    releases = {_release(library) for library in libraries} or {"a NIXL with no libnixl.so"}
    untested = sorted(releases - set(TESTED_RELEASES))
    if not untested and platform.machine() == "x86_64":
        return None
    return (
        f"it has not been tested with {' and '.join(untested or releases)} on "
        f"{platform.machine()}, and NIXL's binary interface is not stable. Install a newer "
        f"spinlane, or one of these wheels for x86_64: {', '.join(TESTED_RELEASES)}"
    )


def _release(library: Path) -> str:
    """NIXL exports no version, so this goes by the record of the wheel that holds the library."""
    if wheel := re.fullmatch(r"\.(\w+)\.mesonpy\.libs", library.parent.name):
        found = metadata.distributions(name=wheel[1], path=[str(library.parents[1])])
        if versions := sorted({distribution.version for distribution in found}):
            return f"{wheel[1].replace('_', '-')}=={' or '.join(versions)}"
    return str(library)


@functools.cache
def _add_to(library: Path) -> None:
    nixl, plugin = ctypes.CDLL(str(library)), ctypes.CDLL(str(_PLUGIN))
    plugin.spinlane_nixl_install(
        ctypes.c_void_p(nixl_calls()), nixl[_GET_MANAGER], nixl[_ADD_PLUGIN]
    )


def _guard(agent: Any, refusal: str | None) -> None:
    """Makes an agent that cannot have the back end say why. NIXL would only skip it."""
    start, create_backend = agent.__init__, agent.create_backend

    @functools.wraps(start)
    def checked_start(self: Any, agent_name: str, nixl_conf: Any = None, *a: Any, **k: Any) -> None:
        if refusal and NAME in getattr(nixl_conf, "backends", ()):
            raise ConfigError(refusal)
        start(self, agent_name, nixl_conf, *a, **k)

    @functools.wraps(create_backend)
    def checked_create(self: Any, backend: str, *arguments: Any, **keywords: Any) -> Any:
        if backend == NAME:
            if cause := refusal or _unsafe_caller():
                raise ConfigError(cause)
            start_log()
        return create_backend(self, backend, *arguments, **keywords)

    agent.__init__, agent.create_backend = checked_start, checked_create


def _unsafe_caller() -> str | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        modules = [str(frame.f_globals.get("__name__"))]
        if modules[0].startswith("vllm."):
            # Its two NIXL connectors make their agents in a method that both inherit.
            modules.append(type(frame.f_locals.get("self")).__module__)
        for prefix, (cause, remedy) in _UNSAFE_CALLERS.items():
            if any(module.startswith(prefix) for module in modules):
                return f"the NIXL back end {NAME} refuses this caller: {cause}. {remedy}."
    return None
