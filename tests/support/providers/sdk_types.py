"""Checks JSON against the TypedDicts of an SDK. Pydantic would let unknown keys pass, and would not
look into an Iterable."""

import functools
import types
import typing

import typing_extensions

WRAPPERS = (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired)


def mismatch(kind, value, path="body"):
    """Where and how `value` is not a `kind`, or None."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if isinstance(kind, typing_extensions.TypeAliasType):
        return mismatch(kind.__value__, value, path)
    if origin in WRAPPERS:
        return mismatch(arguments[0], value, path)
    if origin in (typing.Union, types.UnionType):
        found = [mismatch(each, value, path) for each in arguments if _may_be(each, value)]
        return None if None in found else max(found, key=len, default=f"{path}: unknown type")
    if origin in (typing.Literal, typing_extensions.Literal):
        return None if value in arguments else f"{path}: unsupported value"
    if typing_extensions.is_typeddict(kind):
        return _mismatch_of_fields(kind, value, path)
    if origin is dict:
        return None if isinstance(value, dict) else f"{path}: should be an object"
    if origin:
        if not isinstance(value, list):
            return f"{path}: should be a list"
        found = (mismatch(arguments[0], each, f"{path}.{at}") for at, each in enumerate(value))
        return next(filter(None, found), None)
    is_match = kind in (object, typing.Any, type(value)) or (kind is float and type(value) is int)
    return None if is_match else f"{path}: wrong type"


def _mismatch_of_fields(kind, value, path):
    if not isinstance(value, dict):
        return f"{path}: should be an object"
    hints = _hints(kind)
    for name in value.keys() - hints.keys():
        return f"{path}.{name}: Extra inputs are not permitted"
    for name, hint in hints.items():
        if name in value:
            if found := mismatch(hint, value[name], f"{path}.{name}"):
                return found
        elif typing.get_origin(hint) is typing_extensions.Required:
            return f"{path}.{name}: Field required"
    return None


def _may_be(kind, value):
    """By its tag, so that an error is about the member of a union that was meant."""
    if not (typing_extensions.is_typeddict(kind) and isinstance(value, dict)):
        return True
    tags = {"type", "role"} & value.keys() & _hints(kind).keys()
    return not any(mismatch(_hints(kind)[tag], value[tag]) for tag in tags)


@functools.cache
def _hints(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)
