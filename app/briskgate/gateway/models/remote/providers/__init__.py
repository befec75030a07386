"""The APIs that upstreams speak. Each is one file here, whose name is the `api` that chooses it."""

import importlib
import pkgutil

from briskgate.errors import StartupError
from briskgate.gateway.models.remote.provider import Provider
from briskgate.settings import UpstreamEntry


def provider_for(entry: UpstreamEntry, model: str) -> Provider:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    if entry.api not in names:
        raise StartupError(f"{entry.url} has the api {entry.api}. Use one of {', '.join(names)}.")
    kind: type[Provider] = importlib.import_module(f"{__name__}.{entry.api}").PROVIDER
    return kind(entry, model)
