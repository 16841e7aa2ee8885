"""A KV connector and a weight-transfer engine for vLLM, which finds them through the entry point:

    vllm serve MODEL --kv-transfer-config '{"kv_connector": "SpinlaneConnector", "kv_role": ...}'
    vllm serve MODEL --weight-transfer-config '{"backend": "spinlane"}'

Importing this module does not import vLLM.
"""

import contextlib
import sys
import traceback
from importlib import import_module
from typing import Any

from .. import ConfigError
from ..mooncake._launcher import is_active

NAME = "SpinlaneConnector"
STANDS_IN_FOR = ("MooncakeConnector", "MooncakePullConnector")
SAFE_WAY = "Run a vLLM that docs/serving.md of spinlane names as tested, or a newer spinlane."


def register() -> None:
    """The plugin. Under the launcher, the connector also takes the place of Mooncake's."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory as factory

    for name in (NAME, *STANDS_IN_FOR) if is_active() else (NAME,):
        # If a name cannot be taken over, the launcher's mooncake.engine stops that connector.
        getattr(factory, "_registry", {}).pop(name, None)
        factory.register_connector(name, __name__, NAME)
    # A vLLM that cannot update weights can still use the connector. A plugin may be loaded twice.
    with contextlib.suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory as engines

        engines.register_engine("spinlane", f"{__name__}.weights", "SpinlaneWeightTransferEngine")


def refuse_own_connector() -> None:
    """Refuses a call of the drop-in by vLLM's own Mooncake connector, which would never revoke."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if ".kv_connector.v1.mooncake." in frame.f_globals.get("__name__", ""):
            raise ConfigError(
                "spinlane has not taken the place of vLLM's Mooncake connector, so an aborted "
                "request could write into the next one's blocks. Install spinlane in vLLM's own "
                f'environment, and set "kv_connector": "{NAME}" with no module path.'
            )


def __getattr__(name: str) -> Any:
    if name != NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return import_module(".connector", __name__).SpinlaneConnector
    except ImportError as error:
        raise ImportError(f"this vLLM lacks what {NAME} needs: {error}. {SAFE_WAY}") from error
