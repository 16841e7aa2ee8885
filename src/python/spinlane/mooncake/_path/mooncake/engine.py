"""What `mooncake.engine` resolves to under `python -m spinlane.mooncake`."""

import logging
import os

import spinlane.mooncake
from spinlane._log import show
from spinlane.mooncake import TransferNotify, TransferOpcode
from spinlane.mooncake._transfers import Numbers
from spinlane.sglang import refuse_own_backend
from spinlane.vllm import refuse_own_connector

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]

Read, Write = TransferOpcode.Read, TransferOpcode.Write

SUPPORT_CUDA = SUPPORT_EFA = True
SUPPORT_HIP = SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = SUPPORT_MUSA = False


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"mooncake.engine is spinlane here, which has Mooncake's TransferEngine, and no {name!r}"
    )


class TransferEngine(spinlane.mooncake.TransferEngine):
    __module__ = "spinlane.mooncake"

    def batch_register_memory(
        self, buffer_addresses: Numbers, capacities: Numbers, location: str = "*"
    ) -> int:
        refuse_own_backend()
        refuse_own_connector()
        return super().batch_register_memory(buffer_addresses, capacities, location)


show()
if (_level := os.environ.get("MC_LOG_LEVEL", "").upper()) in ("WARNING", "ERROR"):
    logging.getLogger("spinlane").setLevel(_level)
