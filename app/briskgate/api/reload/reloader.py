"""Applies changed settings to a running server, on SIGHUP or when one of their files changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from briskgate.configuration import Configuration, flag
from briskgate.errors import StartupError
from briskgate.gateway.gateway import Gateway
from briskgate.settings import MEGABYTE, ModelOptions, Settings
from briskgate.store.contracts import StoreError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LIVE_SETTINGS = {
    *ModelOptions.model_fields,  # which reach each model through its entry
    *("model", "api_key", "admin_key", "api_key_file", "admin_key_file", "tenant_models"),
    *("requests_per_minute", "tokens_per_minute", "tokens_per_day", "history_quota_mb"),
    "max_body_mb",
}
Stamp = tuple[int, int, int] | None


class Reloader:
    def __init__(
        self, app: FastAPI, running: Configuration, read: Callable[[], Configuration]
    ) -> None:
        """`read` gives the settings as they are now, or raises StartupError."""
        self._app = app
        self._gateway: Gateway = app.state.gateway
        self._at_start = running.settings
        self._read = read
        self._files = running.files
        self._seen = self._stamps()
        self._is_asked = False
        self._applying: asyncio.Task[None] | None = None
        self._reloaded_at: int | None = None
        self._error: str | None = None
        self._needs_restart: list[str] = []

    def ask(self) -> None:
        self._is_asked = True

    def status(self, *, shows_cause: bool) -> dict[str, Any]:
        """The cause may name other tenants, and files."""
        is_applying = self._applying and not self._applying.done()
        return {
            "state": "applying" if is_applying else "failed" if self._error else "ok",
            "reloaded_at": self._reloaded_at,
            "error": self._error and (self._error if shows_cause else "[hidden]"),
            "needs_restart": self._needs_restart,
        }

    async def watch(self) -> None:
        """A file must first stay the same for a period, so that a half-written one is not read."""
        last = self._seen
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                stamps = await asyncio.to_thread(self._stamps)
                if self._is_asked or stamps == last != self._seen:
                    self._is_asked = False
                    self._seen = stamps
                    await self._cancel()  # one that waits for a download is overtaken
                    self._applying = asyncio.create_task(self._reload())
                last = stamps
        finally:
            await self._cancel()

    async def _cancel(self) -> None:
        if self._applying:
            self._applying.cancel()
            await asyncio.wait([self._applying])

    async def _reload(self) -> None:
        metrics = self._gateway.metrics
        try:
            await self._apply(await asyncio.to_thread(self._read))
            self._error = None
            self._reloaded_at = int(time.time())
            log.info("The settings are reloaded")
        except (StartupError, StoreError, OSError) as error:
            self._error = str(error)
            log.error("The settings are not reloaded, and stay as they were. %s", error)
        except Exception:
            self._error = "Internal error. The server's log has the cause."
            log.exception("The settings are not reloaded")
        metrics.reloads.labels("failed" if self._error else "ok").inc()
        metrics.is_reloaded.set(not self._error)
        metrics.needing_restart.set(len(self._needs_restart))

    async def _apply(self, new: Configuration) -> None:
        gateway = self._gateway
        settings = new.settings
        self._refuse_the_unsafe(new)
        if settings.history_quota_mb:
            await gateway.stores.archive.count_bytes()
        await gateway.catalog.update(new.models)
        # Nothing below waits or fails, so a request meets the old settings whole or the new.
        gateway.set_limits(settings)
        self._app.state.keys.replace(settings)
        self._app.state.max_body_bytes = int(settings.max_body_mb * MEGABYTE)
        self._files = new.files
        self._seen = {file: self._seen.get(file) or _stamp(file) for file in new.files}

        fixed = [name for name in Settings.model_fields if name not in LIVE_SETTINGS]
        changed = [
            name for name in fixed if getattr(settings, name) != getattr(self._at_start, name)
        ]
        if new.matches_by_meaning and not gateway.cache.semantic:
            changed.append("cache_matching")
        self._needs_restart = changed
        if changed:
            log.warning("These take effect only after a restart: %s", ", ".join(map(flag, changed)))

    def _refuse_the_unsafe(self, new: Configuration) -> None:
        settings = new.settings
        gateway = self._gateway
        if not (self._app.state.keys.is_open or settings.api_key or settings.admin_key):
            raise StartupError(
                "They have no key, which would open the server. That needs a restart."
            )
        if settings.config and not settings.config.expanduser().stat().st_size:
            raise StartupError(f"{settings.config} is empty.")
        encoder = self._at_start.semantic_model
        is_served = any(encoder in (each.served_name, *each.aliases) for each in new.models)
        if gateway.cache.semantic and not (gateway.catalog.unlisted or is_served):
            raise StartupError(
                f"The semantic cache uses {encoder}, so removing it needs a restart."
            )

    def _stamps(self) -> dict[Path, Stamp]:
        return {file: _stamp(file) for file in self._files}


def _stamp(file: Path) -> Stamp:
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
