"""The half of the connector in each of vLLM's workers. It runs on the model's thread.

It only hands work to the node and looks at what is done, so nothing here holds a step up.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import draft_layer_names
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.network_utils import get_ip

from .. import Event, InputError
from ..serving import Lease, Load, Node, Offer, Part, Report, choose_nics
from . import bootstrap, cache
from .messages import Returned, Source, Step
from .settings import Settings, is_insecure, secret

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_log = logging.getLogger("spinlane")
# Layers are gathered until a write is worth what it costs the step.
_LAYERWISE_BYTES = 1 << 20


@dataclass
class _Loan:
    """The blocks that one step computes, or has before it."""

    number: int | None
    leases: dict[str, Lease]
    blocks: int
    unready: dict[str, list[Part]]
    gathered: list[Part] = field(default_factory=list)
    computed: torch.cuda.Event | None = None
    ended: bool = False


class WorkerSide:
    def __init__(
        self,
        config: VllmConfig,
        caches: KVCacheConfig,
        settings: Settings,
        tensors: dict[str, torch.Tensor],
        tp_rank: int,
    ) -> None:
        layout, layers = cache.layout(config, caches, tensors, tp_rank)
        # A drafter's cache depends on the token that is sampled, and is written more than once.
        drafts = draft_layer_names(config)
        self._early = {
            name: parts
            for name, parts in layers.items()
            if name not in drafts
            and cache.manager(caches.kv_cache_groups[parts[0].group]) == cache.FULL
            and caches.kv_cache_groups[parts[0].group].kv_cache_specs[name].tokens_per_state == 1
        }
        self._gpu = next((t.device.index for t in tensors.values() if t.is_cuda), None)
        key = secret()
        self.node = Node(
            layout,
            tensors,
            get_ip() if settings.sends else None,
            pairing_timeout=settings.pairing_timeout,
            timeout=settings.timeout,
            nics=None if settings.only_tcp else choose_nics(settings.devices),
            transport="tcp" if settings.only_tcp else None,
            secret=key,
        )
        self._settings, self._signer = settings, bootstrap.Signer(key)
        self._only_loopback = key is None and not is_insecure()
        self._expected: dict[str, Load | str] = {}
        self._loading: dict[str, Load] = {}
        self._refused: list[str] = []
        self._reports: list[Report] = []
        self._offers: dict[str, Offer] = {}
        self._computed: dict[str, Event | None] = {}
        self._sending: dict[str, Offer] = {}
        self._loan: _Loan | None = None
        self._loans: list[_Loan] = []

    def begin_step(self, step: Step) -> None:
        for name, source in step.expected.items():
            # vLLM tells of a request that it has refused by adding one and aborting it.
            wanted = name in step.started or name not in step.aborted
            self._expected[name] = self._expect(source, wanted)
        for name, (tables, claims) in step.started.items():
            if isinstance(load := self._expected.pop(name), str):
                _log.warning("cannot load request %s: %s", name, load)
                self._refused.append(name)
                self._reports.append(Report("load", "failed", {}))
            else:
                load.start(tables, claims)
                self._loading[name] = load
        for name in step.aborted:
            if isinstance(known := self._expected.pop(name, None) or self._loading.get(name), Load):
                known.abort()

        for name, (transfer, claims) in step.offered.items():
            self._offers[name] = self.node.offer(transfer, claims)
        if step.lent:
            leases = {name: self._offers[name].lend(lent) for name, lent in step.lent.items()}
            blocks = max(len(table) for lent in step.lent.values() for table in lent)
            self._loan = _Loan(step.loan, leases, blocks, dict(self._early))
            self._loans.append(self._loan)
        for name, tables in step.finished.items():
            offer = self._sending[name] = self._offers.pop(name)
            offer.lend(tables, last=True).ready(after=self._computed.pop(name, None))
        for name, cause in step.withdrawn.items():
            self._computed.pop(name, None)
            self._offers.pop(name).abort(cause)

    def _expect(self, source: Source | str, wanted: bool) -> Load | str:
        if isinstance(source, str):
            return source
        try:
            listed = self._settings.prefill_servers
            prefill = bootstrap.find(source.url, source.engine_id, self._signer, listed)
        except InputError as error:
            return str(error)
        if self._only_loopback and not bootstrap.is_loopback(prefill.host):
            return f"{prefill} is not on loopback; give both servers the same SPINLANE_SECRET"
        return self.node.expect(source.transfer, prefill, wanted=wanted)

    def layer_computed(self, name: str) -> None:
        if (loan := self._loan) and (parts := loan.unready.pop(name, None)):
            loan.gathered += parts
            if loan.blocks * sum(math.prod(p.shape) for p in loan.gathered) >= _LAYERWISE_BYTES:
                self._announce(loan)

    def step_computed(self) -> None:
        loan, self._loan = self._loan, None
        if loan:
            # A full CUDA graph calls no hook for its layers.
            loan.gathered += [part for parts in loan.unready.values() for part in parts]
            self._computed |= dict.fromkeys(loan.leases, self._announce(loan))
            if self._gpu is not None:
                loan.computed = torch.cuda.current_stream(self._gpu).record_event()

    def _announce(self, loan: _Loan) -> Event | None:
        after = None if self._gpu is None else Event(torch.cuda.current_stream(self._gpu))
        if loan.blocks and loan.gathered:
            names = {part.name for part in loan.gathered}
            for lease in loan.leases.values():
                lease.ready(names, after)
        loan.gathered = []
        return after

    def results(self) -> KVConnectorTransferResults:
        self.node.check()
        results = KVConnectorTransferResults()
        results.finished_recving.update(self._refused)
        results.failed_recving.update(self._refused)
        self._refused.clear()
        for name in [name for name, load in self._loading.items() if load.done]:
            results.finished_recving.add(name)
            if self._loading.pop(name).failure:
                results.failed_recving.add(name)
        for name in [name for name, offer in self._sending.items() if offer.done]:
            results.finished_sending.add(name)
            del self._sending[name]
        return results

    def returned(self) -> Returned | None:
        """The loans that no write reads any more."""
        numbers: Counter[int] = Counter()
        for loan in list(self._loans):
            # The GPU runs behind this thread, and decode may still ask while it computes.
            if not loan.ended and (loan.computed is None or loan.computed.query()):
                loan.ended = loan is not self._loan
                for lease in loan.leases.values() if loan.ended else ():
                    lease.end()
            if loan.ended and all(lease.done for lease in loan.leases.values()):
                self._loans.remove(loan)
                numbers.update([] if loan.number is None else [loan.number])
        return Returned(numbers) if numbers else None

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports + self.node.take_reports()
