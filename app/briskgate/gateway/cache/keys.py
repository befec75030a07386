"""Who may share a cached thing: one tenant, on one exact model. Each cache key starts with that."""

from briskgate.gateway.models.backend import Backend
from briskgate.hashing import digest


def scope(tenant: str, model: Backend) -> str:
    return f"{tenant}:{_model_part(model.name)}:{model.fingerprint}"


def pattern(tenant: str | None, model_name: str | None) -> str:
    """Matches the keys of this tenant and model; None is any."""
    return f"{tenant or '*'}:{_model_part(model_name) if model_name else '*'}:*"


def _model_part(name: str) -> str:
    return digest(name)[:12]  # a name may hold any character
