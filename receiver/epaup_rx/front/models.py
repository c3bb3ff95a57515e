"""What /v1/models says of the adapters and the base."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from epaup.errors import NotFoundError
from epaup_proto.v1.trust_pb2 import Head

if TYPE_CHECKING:
    from epaup.transport.inference.access import Caller
    from epaup_rx.engines.protocol import EngineFacts, StoredRelease
    from epaup_rx.front.dispatch import Dispatcher
    from epaup_rx.lease import Lease
    from epaup_rx.receiver import Receiver

Card = dict[str, Any]


class Models:
    def __init__(self, receiver: Receiver, dispatcher: Dispatcher) -> None:
        self._receiver = receiver
        self._dispatcher = dispatcher

    def visible_to(self, caller: Caller) -> list[Card]:
        """The adapters, at hand or not, and then the base."""
        live: dict[str, StoredRelease | Head] = {**self._receiver.on_request()}
        live.update(self._receiver.live())
        cards = [self._adapter_card(live[name]) for name in sorted(live) if caller.may_use(name)]
        facts = self._dispatcher.facts()
        if facts and facts.base_name not in live and caller.may_use(facts.base_name):
            cards.append(self._base_card(facts))
        return cards

    async def find(self, model: str) -> Card:
        """A version is waited for as a request would wait, so a card means that it can answer."""
        facts = self._dispatcher.facts()
        if facts and self._dispatcher.is_base(model):
            return self._base_card(facts)
        if "@" in model:
            async with self._dispatcher.leasing(model) as lease:
                return self._adapter_card(lease)
        release = self._receiver.current(model) or self._receiver.on_request(model).get(model)
        if release is None:
            raise NotFoundError(f"{model!r:.80} is not live here", "GET /v1/models")
        return self._adapter_card(release)

    def _adapter_card(self, release: StoredRelease | Lease | Head) -> Card:
        facts = self._dispatcher.facts()
        if isinstance(release, Head):
            version, digest = release.stable.version, release.stable.release
        else:
            version, digest = release.version, release.digest
        return {
            **_card(release.name),
            "parent": facts.base_name if facts else None,
            "max_model_len": facts.max_model_len if facts else None,
            "version": version,
            "digest": digest,
            "labels": dict(release.labels),
        }

    def _base_card(self, facts: EngineFacts) -> Card:
        """The gateway tells a trainer what it finds here."""
        return {
            **_card(facts.base_name),
            "parent": None,
            "max_model_len": facts.max_model_len,
            "version": 0,
            "digest": "",
            "labels": {},
            "root": facts.base_root,
            "dtype": facts.dtype,
            "max_lora_rank": facts.max_lora_rank,
            "max_loras": facts.max_loras,
            "logprobs_mode": facts.logprobs_mode,
            "keep_versions": self._receiver.keep_versions,
        }


def _card(name: str) -> Card:
    return {"id": name, "object": "model", "created": 0, "owned_by": "epaup"}
