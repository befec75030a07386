"""What request bodies and the records of data files have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, model_validator

from briskgate.errors import InvalidRequestError


class Schema(BaseModel):
    """Unknown fields are ignored, and null is the same as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that Briskgate cannot honour, with the values that ask for nothing.
    unsupported: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        refuse_unsupported(given, cls.unsupported)
        return {name: value for name, value in given.items() if value is not None}


class Options(Schema):
    """A part of a body. It is frozen, or as a default it would be copied for each request."""

    model_config = ConfigDict(frozen=True)


class KeptAsGiven(BaseModel):
    """Has its own JSON too. That is in a slot, as a private attribute costs 3% of a request."""

    __slots__ = ("_given",)
    if TYPE_CHECKING:
        _given: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(given)
        object.__setattr__(body, "_given", given)
        return body


def refuse_unsupported(given: dict[str, Any], unsupported: dict[str, list[Any]]) -> None:
    for name, harmless in unsupported.items():
        if given.get(name) is not None and given[name] not in harmless:
            message = f"{name} is not supported."
            raise InvalidRequestError(message, param=name, code="unsupported_parameter")


def field_path(location: Sequence[int | str]) -> str:
    """Where a validation error is, as users write it: `messages[0].content`."""
    steps = [step for step in location if step != "[key]"]
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s[:50]}" for s in steps)[1:]
