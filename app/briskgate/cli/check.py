"""briskgate check"""

import argparse
import asyncio
from collections.abc import AsyncIterator
from typing import Any

from briskgate.cli.setting_flags import add_setting_flags, configured
from briskgate.configuration import Configuration
from briskgate.errors import StartupError
from briskgate.settings import Settings
from briskgate.settings.environment import find_mistakes
from briskgate.settings.schema import MEGABYTE

Finding = tuple[bool, str]  # whether it passed, and what was found


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Tries what `serve` would use with these flags, and exits with 1 if any of it fails. It "
        "downloads models but loads none, and asks each upstream for one token."
    )
    add_setting_flags(parser, Settings.model_fields)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    with configured(flags) as configuration:
        failures = asyncio.run(_report(configuration))
    if failures:
        raise StartupError(f"{failures} of the checks failed.")


async def _report(configuration: Configuration) -> int:
    failures = 0
    for check in (_check_settings, _check_stores, _check_models):
        async for has_passed, text in check(configuration):
            print(f"{'ok  ' if has_passed else 'FAIL'}  {text}", flush=True)
            failures += not has_passed
    return failures


async def _check_settings(configuration: Configuration) -> AsyncIterator[Finding]:
    settings = configuration.settings
    keys = len(settings.api_key + settings.admin_key)
    access = (
        f"{keys} keys for {len(settings.tenants)} tenants" if keys else "no key, so open to all"
    )
    if settings.oidc_issuer:
        access = f"{keys} keys, and the tokens of {settings.oidc_issuer}"
    yield True, f"settings: {access}"
    for mistake in find_mistakes(settings.config):
        yield False, f"settings: {mistake}"


async def _check_stores(configuration: Configuration) -> AsyncIterator[Finding]:
    from briskgate.gateway.history.labels import labels_of
    from briskgate.store.contracts import StoreError
    from briskgate.store.stores import Stores

    settings = configuration.settings
    try:
        stores = Stores(settings, labels_of)
    except StartupError as error:
        yield False, f"stores: {error}"
        return
    if not settings.redis_url:
        yield True, f"history: SQLite, in {settings.data_dir}"
    for role, checkup in stores.checkups.items():
        try:
            await checkup.check()
            yield True, f"{role}: Redis answers"
        except StoreError as error:
            yield False, f"{role}: {error}"
    await stores.close()


async def _check_models(configuration: Configuration) -> AsyncIterator[Finding]:
    from briskgate.gateway.assembly import build_catalog
    from briskgate.telemetry.metrics import Metrics

    try:
        catalog = build_catalog(configuration, Metrics())
    except StartupError as error:
        yield False, f"models: {error}"
        return
    always_loaded = 0
    largest_lazy = 0
    try:
        for backend in catalog.backends:
            try:
                summary, needed = await backend.check()
            except StartupError as error:
                yield False, f"{backend.name}: {error}"
                continue
            need = f"; needs up to {needed / MEGABYTE:,.0f} MB" if needed else ""
            yield True, f"{backend.name}: {summary}{need}"
            if backend.entry.lazy:
                largest_lazy = max(largest_lazy, needed)
            else:
                always_loaded += needed
    finally:
        await catalog.close()
    if budget := configuration.settings.memory_budget_mb:
        total = (always_loaded + largest_lazy) / MEGABYTE
        yield total <= budget, f"memory: {total:,.0f} MB at once, of a budget of {budget:,.0f}"
