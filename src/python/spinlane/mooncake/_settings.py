"""From Mooncake's arguments and variables to an engine's settings. Ours always win over these."""

from __future__ import annotations

import ipaddress
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from .._errors import ConfigError, DeviceError
from .._native import configured, nic_ports
from ._launcher import is_active

log = logging.getLogger("spinlane")

# Those that the engine reads by itself, those that are read in this package, and LMCache's own.
_HONOURED = {
    *("MC_GID_INDEX", "MC_IB_SL", "MC_IB_TC", "MC_MTU", "MC_PKEY_INDEX", "MC_TE_FILTERS"),
    *("MC_CUSTOM_TOPO_JSON", "MC_FORCE_TCP", "MC_IB_PCI_RELAXED_ORDERING", "MC_IB_PORT"),
    *("MC_MIN_RPC_PORT", "MC_MAX_RPC_PORT", "MC_MIN_PRC_PORT", "MC_MAX_PRC_PORT"),
    *("MC_HANDSHAKE_PORT", "MC_LEGACY_RPC_PORT_BINDING", "MC_TCP_BIND_ADDRESS", "MC_USE_IPV6"),
    *("MC_HANDSHAKE_CONNECT_TIMEOUT", "MC_TRANSFER_TIMEOUT", "MC_METADATA_CLUSTER_ID"),
    *("MC_LOG_LEVEL", "MC_TE_METRIC", "MC_TE_METRIC_INTERVAL_SECONDS"),
    *("MC_TE_DEVICE", "MC_TE_PROTOCOL"),
}
_RDMA = ("", "auto", "rdma", "efa", "ib", "roce", "verbs")
_EVERY_DEVICE = ("auto", "auto-discovery", "all", "*")

# Mooncake's defaults.
_PORTS = 15000, 17000
_CONNECT_SECONDS, _TRANSFER_SECONDS, _LEAST_TRANSFER_SECONDS = 5, 30, 5

# A peer may be paused for as long as a call has. This covers the extra time of a call of 120 GB.
_PAUSE_MARGIN_SECONDS = 120

_warned: set[str] = set()


def warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        log.warning("%s", text)


def flag(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def number(variable: str, allowed: range, default: int) -> int:
    """The digits that a value starts with, as Mooncake reads it. A bad one never stops a start."""
    if not (text := os.environ.get(variable)):
        return default
    if (digits := re.match(r"\s*[-+]?[0-9]{1,18}", text)) and int(digits[0]) in allowed:
        return int(digits[0])
    warn_once(f"{variable}={text} is ignored: it must be from {allowed[0]} to {allowed[-1]}")
    return default


def name_unhonoured() -> None:
    """Never with its value, which may be a password."""
    for variable in sorted(os.environ):
        if variable.startswith("MC_") and variable not in _HONOURED:
            warn_once(f"{variable} has no effect on spinlane")


def timeout() -> int:
    """The seconds that a call has, besides those for its bytes."""
    given = number("MC_TRANSFER_TIMEOUT", range(-(1 << 31), 1 << 31), _TRANSFER_SECONDS)
    return max(given, _LEAST_TRANSFER_SECONDS)


def split(name: str) -> tuple[str, str]:
    """The host, with no brackets, and the port if there is one."""
    if found := re.fullmatch(r"\[(.*)\](?::(.*))?", name := name.strip()):
        return found[1], found[2] or ""
    try:
        ipaddress.IPv6Address(name.partition("%")[0])
        has_port = ":" in name.partition("%")[2]
    except ValueError:
        has_port = ":" in name
    return name.rpartition(":")[::2] if has_port else (name, "")


def before_port(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_only_tcp(protocol: str) -> bool:
    """Mooncake takes any protocol, and then chooses by the hardware."""
    if (word := protocol.strip().lower()) not in ("tcp", *_RDMA):
        warn_once(f"spinlane has no protocol {protocol!r}, and takes the best way to each peer")
    return word == "tcp" or flag("MC_FORCE_TCP")


def _listed(devices: str) -> list[str] | None:
    """The devices that the caller or a topology file names, or None for all."""
    if path := os.environ.get("MC_CUSTOM_TOPO_JSON"):
        try:
            places = json.loads(Path(path).read_text()).values()
            return list(dict.fromkeys(str(it) for place in places for it in [*place[0], *place[1]]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            warn_once(f"MC_CUSTOM_TOPO_JSON is ignored: {error}")
    names = re.findall(r"""[^\s,;\[\]"']+""", devices)
    return names if names and not any(it.lower() in _EVERY_DEVICE for it in names) else None


def usable_ports(devices: str) -> list[str] | None:
    """The ports of the listed devices that work, or None if there is no list."""
    names, ports = _listed(devices), []
    if names is None:
        return None
    allowed = re.findall(r"[^\s,]+", os.environ.get("MC_TE_FILTERS", ""))
    for name in names:
        try:
            found = nic_ports(name)
        except (ConfigError, DeviceError) as error:
            log.warning("skipping the NIC %s: %s", name, error)
            continue
        ports += [it for it in found if not allowed or it.partition(":")[0] in allowed]
    return ports


def all_ports() -> list[str]:
    """Those that an engine takes with no list."""
    try:
        return nic_ports(None)
    except DeviceError:
        return []


def _below_ours(settings: dict[str, object]) -> dict[str, object]:
    ours = configured()
    return {key: value for key, value in settings.items() if key not in ours}


def address_settings(address: str, *, has_default_ports: bool = True) -> dict[str, object]:
    """For an engine that peers know as `address`, which has a port only if it must listen there."""
    settings: dict[str, object] = {"advertise": address}
    names = [
        f"MC_{end}_{'RPC' if f'MC_{end}_RPC_PORT' in os.environ else 'PRC'}_PORT"
        for end in ("MIN", "MAX")
    ]
    first, last = (
        number(it, range(1, 1 << 16), usual) for it, usual in zip(names, _PORTS, strict=True)
    )
    if first > last:
        warn_once(f"{' and '.join(names)} are ignored: {first} is above {last}")
        first, last = _PORTS
    if not split(address)[1] and (has_default_ports or any(map(os.environ.get, names))):
        settings["listen_ports"] = f"{first}-{last}"
    return _below_ours(settings)


def server_settings(host: str, has_secret: bool = False) -> dict[str, Any]:
    """For a rank of vLLM or SGLang. With no secret they serve only on loopback."""
    ours, settings = configured(), address_settings(host, has_default_ports=is_active())
    if is_active():
        name_unhonoured()
    if has_secret or "secret" in ours or ours.get("insecure") == "true":
        return settings
    return settings | _below_ours({"listen": f"{before_port(split(host)[0])}:0"})


def time_settings() -> dict[str, object]:
    """A call's own time ends it, and none of the engine's shorter ones."""
    patience = f"{min(timeout() + _PAUSE_MARGIN_SECONDS, 365 * 24 * 3600)}s"
    connect = number("MC_HANDSHAKE_CONNECT_TIMEOUT", range(1, 3600), _CONNECT_SECONDS)
    return _below_ours(
        {"peer_timeout": patience, "deadline": patience, "connect_timeout": f"{connect}s"}
    )


def nic_settings(devices: str) -> dict[str, object]:
    """Unlike a NIC that is named, one that passes a filter is left out if it cannot be opened."""
    relaxed = number("MC_IB_PCI_RELAXED_ORDERING", range(3), 1) != 0
    settings = _below_ours({"verbs.relaxed_ordering": relaxed})
    if not devices.strip() and "nic" in configured():
        return settings
    ports, port = usable_ports(devices), number("MC_IB_PORT", range(1, 256), 0)
    if port:
        ports = [it for it in (all_ports() if ports is None else ports) if it.endswith(f":{port}")]
    if ports:
        return settings | {"nic": "auto", "verbs.filter": "=" + ",".join(ports)}
    try:
        if ports is None and nic_ports(None):
            return settings
        reason = "no NIC that is listed works"
    except DeviceError as error:
        reason = str(error)
    log.warning("falling back to TCP for peers on other hosts: %s", reason)
    return settings if ports is None else {"forbid": "verbs"}
