"""The log's lines on who did what. They are written whatever the log's level."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Scope

from briskgate.errors import ForbiddenError

log = logging.getLogger("briskgate.audit")
log.setLevel(logging.INFO)


def audit(action: str, scope: Scope | None = None, /, **what: object) -> None:
    """Without a scope, it is the server's own act."""
    who = {}
    if scope:
        caller = scope["caller"]
        address = scope["client"][0] if scope.get("client") else None
        who = {"tenant": caller.tenant, "key": caller.key, "user": caller.person, "from": address}
    fields = {"action": action} | {name: each for name, each in who.items() if each} | what
    log.info("Audit", extra={"fields": fields})


@contextmanager
def audited(action: str, scope: Scope, **what: object) -> Iterator[dict[str, object]]:
    """Yields `what`, to add results to. One that fails may have been done in part."""
    outcome = "failed"
    try:
        yield what
        outcome = "done"
    except ForbiddenError:
        outcome = "forbidden"
        raise
    finally:
        audit(action, scope, outcome=outcome, **what)
