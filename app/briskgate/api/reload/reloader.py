"""A reload, in the order of what is urgent: keys and limits at once, and then the models."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import FastAPI

from briskgate.api.access.audit import audit
from briskgate.api.reload.changes import list_changes
from briskgate.api.reload.files import Cut, Stamp, find_cut, stamp, stamp_as_of
from briskgate.api.reload.keys import KeyReader, ReadKeys
from briskgate.configuration import Configuration, configure, find_idle_limits, flag, read_overrides
from briskgate.errors import StartupError
from briskgate.gateway.gateway import Gateway
from briskgate.settings import Settings
from briskgate.settings.config_file import KEY_SETTINGS
from briskgate.settings.schema import DEFAULT_MODEL, LIMITS, ModelOptions
from briskgate.settings.secrets import UnreadableFileError, read_text
from briskgate.store.contracts import StoreError
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LIVE_SETTINGS = {
    *ModelOptions.model_fields,  # which reach each model through its entry
    *("model", *KEY_SETTINGS, *LIMITS, "tenant_models", "max_body_mb"),
}
INTERNAL_ERROR = "Internal error. The server's log has the cause."
Stamps = dict[Path, Stamp | None]


class _Read(NamedTuple):
    keys: ReadKeys
    rest: Configuration | None  # None if it is refused
    problems: list[str]
    files: list[Path]  # to follow


class Reloader:
    def __init__(
        self, app: FastAPI, running: Configuration, flags: dict[str, Any], read_at_ns: int
    ) -> None:
        self._app = app
        self._gateway: Gateway = app.state.gateway
        self._flags = flags
        self._overrides = read_overrides(flags)
        self._at_start = running.settings
        self._config = running.settings.config and running.settings.config.expanduser()
        self._seen = {file: stamp_as_of(file, read_at_ns) for file in running.files}
        # The last config that was accepted: less its keys, and as its file was.
        self._accepted = _without_keys(running)
        self._loaded = self._accepted  # the last whose models all started
        self._accepted_text = self._read_config()
        self._accepted_stamp = self._config and self._seen[self._config]
        self._settings = running.settings  # in force, with the keys
        self._key_reader = KeyReader(running.settings, self._overrides, self._accepted_text)
        self._is_asked = False
        self._loading: asyncio.Task[None] | None = None
        self._reloaded_at: int | None = None
        self._problems: list[str] = []  # of the files as they were last read
        self._load_error: str | None = None
        self._needs_restart: list[str] = []

    def ask(self) -> None:
        self._is_asked = True

    def status(self, *, shows_cause: bool) -> dict[str, Any]:
        """The cause may name other tenants, and files."""
        is_loading = self._loading and not self._loading.done()
        return {
            "state": "applying" if is_loading else "failed" if self._error else "ok",
            "reloaded_at": self._reloaded_at,
            "error": self._error and (self._error if shows_cause else "[hidden]"),
            "needs_restart": self._needs_restart,
        }

    async def watch(self, start: Awaitable[None]) -> None:
        """Files are read once they have stayed the same for a period. Models wait for `start`."""
        last = self._seen
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                stamps = await asyncio.to_thread(_stamps, list(self._seen))
                if self._is_asked or stamps == last != self._seen:
                    await self._reload(stamps, start)
                last = stamps
        finally:
            await cancel_all([self._loading])

    @property
    def _error(self) -> str | None:
        return " ".join(filter(None, [*self._problems, self._load_error])) or None

    async def _reload(self, stamps: Stamps, start: Awaitable[None]) -> None:
        is_asked = self._is_asked
        self._is_asked = False
        self._seen = stamps
        earlier = self._accepted
        read_at_ns = time.time_ns()
        try:
            read = await asyncio.to_thread(self._read, is_asked=is_asked)
        except Exception:
            log.exception("The settings are not reloaded")
            self._problems = [INTERNAL_ERROR]
            return self._report()
        self._seen = {
            file: stamps[file] if file in stamps else stamp_as_of(file, read_at_ns)
            for file in read.files
        }
        self._problems = read.problems
        keys_before = self._app.state.keys.names
        self._apply_access(read.keys)
        audit(
            "reload",
            cause="SIGHUP" if is_asked else "a file changed",
            outcome="failed" if read.problems else "done",
            **list_changes(keys_before, self._app.state.keys.names, earlier, self._accepted),
        )
        if not read.rest:
            return self._report()
        if self._loading and not self._loading.done():
            if read.rest == earlier:  # a key's rotation must not start a long download again
                return None
            await cancel_all([self._loading])
        self._loading = asyncio.create_task(self._load(read.rest, start))
        return None

    def _read(self, *, is_asked: bool) -> _Read:
        """On a thread."""
        text = self._read_config()
        cut = find_cut(self._accepted_text, text)
        files = self._accepted.files
        rest = None
        problems = []
        try:
            new = _without_keys(configure(self._flags, ignored=KEY_SETTINGS))
            files = new.files
            self._require_whole(new, cut, is_asked=is_asked)
            self._require_safe(new, text)
            rest = self._accepted = new
            self._accepted_text = text
            self._accepted_stamp = self._config and self._seen[self._config]
        except StartupError as error:
            problems.append(str(error))
            if isinstance(error, UnreadableFileError):
                files = [*files, error.path]
        except Exception:  # not even a bug may keep a key from being taken away
            log.exception("The config file is not reloaded")
            problems.append(INTERNAL_ERROR)

        def is_whole(file: Path) -> bool:
            is_torn = file == self._config and cut == "within a line"
            return not (is_torn or self._is_being_written(file))

        keys = self._key_reader.read(text, is_whole, has_limits=rest is not None)
        problems += keys.problems
        problems += [_being_written(file) for file in keys.files if self._is_being_written(file)]
        return _Read(keys, rest, problems, files + keys.files)

    def _read_config(self) -> str:
        """One that cannot be read lists no key."""
        with contextlib.suppress(StartupError):
            return read_text(self._config) if self._config else ""
        return ""

    def _is_being_written(self, file: Path) -> bool:
        now = stamp(file)
        return bool(now and now.has_writer) or now != self._seen.get(file, now)

    def _require_whole(self, new: Configuration, cut: Cut | None, *, is_asked: bool) -> None:
        for file in filter(self._is_being_written, new.files):
            raise StartupError(_being_written(file))
        if cut == "within a line":  # even if that line has only a key, whose start would be one too
            raise StartupError(
                f"{self._config} ends within a line, and may have been cut short. If it is whole, "
                "end it with a newline."
            )
        if not self._config or new in (self._accepted, self._loaded):  # it lost nothing that ran
            return
        before = self._accepted_stamp
        now = self._seen[self._config]
        is_renamed_into_place = before and now and before.inode != now.inode
        if cut and not (is_asked or is_renamed_into_place):
            raise StartupError(
                f"{self._config} has lost its last lines, and may have been cut short. If it is "
                "whole, send SIGHUP, or add `...` as its last line."
            )

    def _require_safe(self, new: Configuration, text: str) -> None:
        gateway = self._gateway
        is_default = [each.model for each in new.models] == [DEFAULT_MODEL]
        is_named = DEFAULT_MODEL in text or "model" in self._overrides
        had_others = [each.model for each in self._accepted.models] != [DEFAULT_MODEL]
        if is_default and had_others and not is_named:
            raise StartupError(f"{self._config} no longer names any model.")
        encoder = self._at_start.semantic_model
        is_served = any(encoder in (each.served_name, *each.aliases) for each in new.models)
        if gateway.cache.semantic and not (gateway.catalog.unlisted or is_served):
            raise StartupError(
                f"The semantic cache uses {encoder}, so removing it needs a restart."
            )

    def _apply_access(self, keys: ReadKeys) -> None:
        """Nothing here waits or fails, so a new key comes together with its limits."""
        quota = {"history_quota_mb": self._settings.history_quota_mb}  # it needs a count first
        self._settings = self._accepted.settings.model_copy(update=keys.by_setting | quota)
        self._gateway.set_limits(self._settings)
        state = self._app.state
        state.keys.replace(self._settings)
        if keys.are_meant:
            state.keys.is_open = False
        state.fronts.set_access(self._settings, is_open=state.keys.is_open)
        if not (state.keys.is_open or state.keys.issuer or any(keys.by_setting.values())):
            log.warning("No key is left, so every call is refused until one is added")
        for warning in find_idle_limits(self._settings):
            log.warning("%s", warning)

    async def _load(self, new: Configuration, start: Awaitable[None]) -> None:
        gateway = self._gateway
        try:
            await asyncio.shield(start)
            if quota := new.settings.history_quota_mb:
                await gateway.stores.archive.count_bytes()
            self._settings = self._settings.model_copy(update={"history_quota_mb": quota})
            gateway.set_limits(self._settings)
            state = self._app.state
            state.fronts.set_access(self._settings, is_open=state.keys.is_open)
            await gateway.catalog.update(new.models)
            await asyncio.shield(state.fronts.set_models(new.models))
            self._loaded = new
            self._load_error = None
        except (StartupError, StoreError, OSError) as error:
            self._load_error = str(error)
        except Exception:
            log.exception("The models are not reloaded")
            self._load_error = INTERNAL_ERROR
        self._note_what_needs_a_restart(new)
        self._report()

    def _note_what_needs_a_restart(self, new: Configuration) -> None:
        fixed = [name for name in Settings.model_fields if name not in LIVE_SETTINGS]
        changed = [
            name for name in fixed if getattr(new.settings, name) != getattr(self._at_start, name)
        ]
        if new.matches_by_meaning and not self._gateway.cache.semantic:
            changed.append("cache_matching")
        self._needs_restart = changed
        if changed:
            log.warning("These take effect only after a restart: %s", ", ".join(map(flag, changed)))

    def _report(self) -> None:
        if self._error:
            log.error("Only part of the settings is reloaded. %s", self._error)
        else:
            self._reloaded_at = int(time.time())
            log.info("The settings are reloaded")
        metrics = self._gateway.metrics
        metrics.reloads.labels("failed" if self._error else "ok").inc()
        metrics.is_reloaded.set(not self._error)
        metrics.needing_restart.set(len(self._needs_restart))


def _stamps(files: list[Path]) -> Stamps:
    return {file: stamp(file) for file in files}


def _without_keys(configuration: Configuration) -> Configuration:
    settings = configuration.settings.model_copy(update={name: [] for name in KEY_SETTINGS})
    return configuration._replace(settings=settings)


def _being_written(file: Path) -> str:
    return f"{file} is still being written."
