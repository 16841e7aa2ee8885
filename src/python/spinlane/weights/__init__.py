"""Moves a state dict from a trainer to its servers, with one call at each. It needs PyTorch.

    sender = Sender("10.0.0.7:0", servers=8)        receiver = Receiver(address_of_sender)
    sender.send(model.state_dict(), version)        receiver.receive(model.state_dict())

The trainer grants its tensors for the length of its call. Each server checks them against its own,
and reads what it holds straight into place.
"""

from .files import map_safetensors
from .matching import MismatchError
from .receiver import Receiver
from .sender import Report, Sender
from .tensors import Shard

__all__ = ["MismatchError", "Receiver", "Report", "Sender", "Shard", "map_safetensors"]
