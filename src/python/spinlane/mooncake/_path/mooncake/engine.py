"""What `mooncake.engine` resolves to under `python -m spinlane.mooncake`."""

from collections.abc import Sequence

import spinlane.mooncake
from spinlane._log import show
from spinlane.sglang import refuse_own_backend
from spinlane.vllm import refuse_own_connector

__all__ = ["TransferEngine"]


class TransferEngine(spinlane.mooncake.TransferEngine):
    __module__ = "spinlane.mooncake"

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        refuse_own_backend()
        refuse_own_connector()
        return super().batch_register_memory(buffer_addresses, capacities, location)


show()
