"""What a node tells its server's metrics."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Report:
    """How one request's transfer ended on one rank."""

    side: Literal["load", "send"]
    outcome: Literal["done", "aborted", "failed"]
    nbytes: dict[str, int]
    """By path, such as "verbs/gpudirect"."""
    seconds: float | None = None
    """If it is done: from decode's grant, or from prefill's first write."""
    revocation_seconds: float | None = None
    """If it had a grant: from the load's end until its blocks were safe."""
