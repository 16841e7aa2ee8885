"""Moves requests' KV caches from prefill to decode servers. It knows no server, and needs NumPy.

Each rank of a server describes its cache as a Layout of Parts, and starts one Node. Decode makes a
Load for each request, and prefill an Offer under the same transfer id, in either order. No call
blocks: the node's thread does the work, and the server looks at `done` when it likes.

    load = node.expect(transfer, prefill)           offer = node.offer(transfer, claims)
    load.start(tables, claims)                      offer.lend(tables, last=True).ready()
    load.done, load.failure                         offer.done

`tables` has a list for each group of parts: the request's block at each position, or SKIP.
"""

from .layout import SKIP, Layout, MismatchError, Part, Tables
from .model import model_facts
from .node import Node, choose_nics
from .receiver import Load, Prefill
from .report import Report
from .sender import Lease, Offer

__all__ = [
    "SKIP",
    "Layout",
    "Lease",
    "Load",
    "MismatchError",
    "Node",
    "Offer",
    "Part",
    "Prefill",
    "Report",
    "Tables",
    "choose_nics",
    "model_facts",
]
