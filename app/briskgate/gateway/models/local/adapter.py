"""An adapter: a model of its own to clients, which runs in the workers of its base."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from msgspec.structs import replace

from briskgate.errors import UnavailableError
from briskgate.gateway.models.backend import Checked, Status
from briskgate.gateway.models.local.backend import LocalBackend
from briskgate.gateway.prompt.encoder import Encoder
from briskgate.gateway.prompt.model_text import has_own_template
from briskgate.hashing import digest
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Adapter, Generate, Source
from briskgate.settings import ModelEntry


class AdapterBackend(LocalBackend):
    base: LocalBackend
    _adapter: Adapter  # once it has started

    def __init__(self, entry: ModelEntry, base: LocalBackend) -> None:
        self._share(entry, base)
        self.base = base
        self._own_source: Source | None = None  # if it was tuned with another chat template
        self._own_encoder: Encoder | None = None
        self._holds_base = False

    @property
    def workers(self) -> Sequence[WorkerProcess]:
        return ()

    async def check(self) -> Checked:
        assert self.entry.lora
        planned = await self._pool.prepare_adapter(self.entry.lora.source)
        assert planned.adapter
        self._adapter = planned.adapter
        folder = planned.adapter.text_folder
        if folder and not self.entry.chat_template:
            own = replace(planned.source, tokenizer_folder=folder)
            self._own_source = own if has_own_template(own, planned.source) else None
        return Checked(
            f"on the workers of {self.base.name}", planned.adapter.size * self.entry.workers
        )

    async def pull(self) -> None:
        await self.check()

    async def start(self) -> None:
        self._holds_base = True
        self.base.holders += 1
        await self.base.has_started.wait()
        await self.check()
        self.has_started.set()

    async def close(self) -> None:
        self.base.holders -= self._holds_base
        self._holds_base = False
        await self._running.close()

    def status(self) -> Status:
        (row,) = super().status().models
        size = self._adapter.size if self.has_started.is_set() else 0
        source = self.entry.lora and self.entry.lora.source
        return Status([row | {"adapter": source, "base": self.base.name, "memory_bytes": size}])

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        if not self.has_started.is_set():
            raise UnavailableError(f"{self.name} is still loading.", code="model_loading")
        async with super().use():
            facts = self._slot.encoder.facts
            if self._own_source and not (self._own_encoder and self._own_encoder.facts == facts):
                self._own_encoder = await asyncio.to_thread(
                    Encoder, self.entry, self._own_source, facts
                )
            yield

    @property
    def fingerprint(self) -> str:
        """The packed folder is named by its contents."""
        return digest(self._encoder.fingerprint, self._adapter.folder.rpartition("/")[2])

    @property
    def _encoder(self) -> Encoder:
        return self._own_encoder or self._slot.encoder

    def _for_workers(self, sequence: Generate) -> Generate:
        """The system prompt that every worker has computed is the base's."""
        return replace(sequence, adapter=self._adapter, public_tokens=0)
