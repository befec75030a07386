"""What a key or a token stands for."""

import math
from typing import NamedTuple

from fastapi import Request

from briskgate.errors import ForbiddenError, UnknownKeyError


class Caller(NamedTuple):
    tenant: str
    is_admin: bool = False
    key: str = ""  # as usage and logs name it
    person: str | None = None  # a token's subject, who reaches only what is their own
    expires: float = math.inf

    @property
    def viewer(self) -> str | None:
        """The tenant whose view of the server it has. None is the whole."""
        return None if self.is_admin else self.tenant

    def tenant_to_act_on(self, named: str | None) -> str | None:
        """None is all of them."""
        if self.person:
            raise ForbiddenError("This concerns a whole tenant, so it needs a key and not a token.")
        if not self.is_admin and named not in (None, self.tenant):
            raise ForbiddenError("Naming another tenant needs an admin key.", param="tenant")
        return self.viewer or named

    def users(self, named: list[str]) -> list[str]:
        """Whose request it is. One who has signed in cannot speak for another."""
        return [self.person] if self.person else named


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def refused(problem: str) -> UnknownKeyError:
    return UnknownKeyError(problem, code="invalid_api_key")
