"""The API of Mooncake's TransferEngine on spinlane.

`python -m spinlane.mooncake` runs an unchanged program on it. Both ends must run spinlane.
"""

from ._engine import TransferEngine
from ._types import TransferNotify, TransferOpcode

__all__ = ["TransferEngine", "TransferNotify", "TransferOpcode"]

TransferEngine.__module__ = __name__
