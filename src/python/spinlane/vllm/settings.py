"""The connector's settings, and the modes of vLLM in which it refuses to start."""

from __future__ import annotations

import math
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import ConfigError
from ..mooncake._settings import flag

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_OFF = ("", "0", "false", "off", "no")


@dataclass(frozen=True)
class Settings:
    """From `kv_connector_extra_config`, whose keys for Mooncake's connector keep their meaning."""

    sends: bool
    loads: bool
    layerwise: bool
    only_tcp: bool
    devices: str
    pairing_timeout: float
    timeout: float
    prefill_servers: tuple[str, ...]

    @classmethod
    def of(cls, config: VllmConfig) -> Settings:
        for unsafe, cause in _refusals(config):
            if unsafe:
                raise ConfigError(f"spinlane's KV connector cannot start: {cause}")
        transfer = config.kv_transfer_config
        extra = transfer.kv_connector_extra_config
        servers = extra.get("prefill_servers", [])
        if not isinstance(servers, list) or not all(isinstance(each, str) for each in servers):
            raise ConfigError(f'prefill_servers is {servers!r}, and must be like ["host:8998"]')
        timeout = os.environ.get("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT") or 480
        layerwise = _choice(extra, "transfer_mode", "layerwise", "request") == "layerwise"
        return cls(
            sends=transfer.kv_role != "kv_consumer",
            loads=transfer.kv_role != "kv_producer",
            # With micro-batches, a layer's hook comes before all of the step's tokens are there.
            layerwise=layerwise and not config.parallel_config.use_ubatching,
            only_tcp=_only_tcp(extra),
            devices=str(extra.get("device_name") or "").strip(),
            pairing_timeout=_seconds(extra, "pairing_timeout", 60),
            timeout=_seconds(extra, "timeout", timeout),
            prefill_servers=tuple(servers),
        )


def uses_cuda_ipc(extra: dict[str, Any]) -> bool:
    if not isinstance(wanted := extra.get("cuda_ipc", True), bool):
        raise ConfigError(f"cuda_ipc is {wanted!r}, and must be true or false")
    return wanted and not _only_tcp(extra)


def _only_tcp(extra: dict[str, Any]) -> bool:
    protocol = _choice(extra, "mooncake_protocol", "rdma", "tcp", "efa")
    return protocol == "tcp" or flag("MC_FORCE_TCP")


def _choice(extra: dict[str, Any], key: str, *choices: str) -> str:
    if (value := extra.get(key, choices[0])) not in choices:
        raise ConfigError(f"{key} is {value!r}, and with spinlane must be {' or '.join(choices)}")
    return str(value)


def _seconds(extra: dict[str, Any], key: str, default: object) -> float:
    value = extra.get(key, default)
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{key} is {value!r}, and must be a positive number of seconds")


def _refusals(config: VllmConfig) -> list[tuple[object, str]]:
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    extra = transfer.kv_connector_extra_config
    tent = [v for v in ("MC_USE_TENT", "MC_USE_TEV1") if os.environ.get(v, "").lower() not in _OFF]
    if extra.get("transfer_engine") not in (None, "te"):
        tent.append(f'"transfer_engine": "{extra["transfer_engine"]}"')
    return [
        (
            tent,
            f"{' and '.join(tent)} asks for Mooncake's TENT engine, which would go round spinlane "
            "and cannot revoke an aborted request's blocks. Remove the setting.",
        ),
        (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1,
            "context parallelism splits a block's tokens over ranks, which it cannot follow. "
            "Use tensor or pipeline parallelism.",
        ),
        (
            parallel.distributed_executor_backend == "external_launcher",
            "it needs one scheduler for all ranks. Use --distributed-executor-backend mp or ray.",
        ),
        (
            getattr(transfer, "enable_kv_checksum", False),
            "it carries no checksums, so nothing would be verified. Remove enable_kv_checksum.",
        ),
        (
            extra.get("bootstrap_server_address"),
            "prefill runs its own bootstrap server, which signs its answers. Remove "
            "bootstrap_server_address, and set VLLM_MOONCAKE_BOOTSTRAP_PORT.",
        ),
        (
            extra.get("custom_mem_pool"),
            "it has no memory pool of its own, and needs none. Remove custom_mem_pool.",
        ),
    ]


def secret() -> bytes | None:
    """The engine's secret, from where the engine would take it."""
    text, file = os.environ.get("SPINLANE_SECRET"), os.environ.get("SPINLANE_SECRET_FILE")
    try:
        if not text and not file and (config := os.environ.get("SPINLANE_CONFIG")):
            data = Path(config).read_bytes()
            lines = data.decode("utf-16" if b"\0" in data else "utf-8-sig")
            # The file's other values may go without the quotes that tomllib insists on.
            if found := re.search(r"(?im)^\s*(secret(?:[-_]file)?)\s*=\s*(\S.*?)\s*$", lines):
                key, value = found.groups()
                if value[0] in "\"'":
                    value = tomllib.loads(f"value = {value}")["value"]
                if key.lower() == "secret":
                    text = value
                else:
                    file = str(Path(config).parent / value)
        data = os.fsencode(text) if text else Path(file).read_bytes() if file else b""
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read spinlane's secret: {error}") from None
    return data.rstrip(b"\r\n") or None


def is_insecure() -> bool:
    return os.environ.get("SPINLANE_INSECURE", "").lower() not in _OFF
