"""The keys of cached things. Each starts with a scope: one tenant, on one exact model."""

import functools

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message, Text
from briskgate.chat.turns import with_numbered_calls
from briskgate.gateway.models.backend import Backend, Job
from briskgate.gateway.request import Prompt
from briskgate.hashing import digest

REPLY_FORMAT = 3  # of what is stored under a reply's key


def scope(tenant: str, backend: Backend) -> str:
    return f"{tenant}:{_model_part(backend.name)}:{backend.fingerprint}"


def pattern(tenant: str | None, model_name: str | None) -> str:
    """Matches the keys of this tenant and model; None is any."""
    return f"{tenant or '*'}:{_model_part(model_name) if model_name else '*'}:*"


def user_tag(tenant: str, user: str) -> str:
    return f"{tenant}:{digest(user)}"


def reply_key(job: Job, backend: Backend) -> str | None:
    """None if the reply is a random draw, which is not cached unless the model asks for that."""
    request = backend.deciding_part(job.request)
    entry = backend.entry
    if not (backend.is_greedy(request) or request.seed is not None or entry.cache_sampled):
        return None
    if chat := request.chat:
        request = replace(request, prompts=[with_numbered_calls(chat)])
    if is_loose := entry.cache_matching == "loose" and not request.echo:
        request = replace(request, prompts=list(map(_fold_prompt, request.prompts)))
    fingerprint = digest(
        REPLY_FORMAT, backend.template_date, entry.max_prompt_tokens, is_loose, request
    )
    return f"{job.scope}:{fingerprint}"


@functools.cache
def _model_part(name: str) -> str:
    return digest(name)[:12]  # a name may hold any character


def _fold_prompt(prompt: Prompt) -> Prompt:
    """Makes the user's text the same whatever its case and spacing."""
    if isinstance(prompt, Chat):
        messages = [_fold_message(m) if m.role == "user" else m for m in prompt.messages]
        return replace(prompt, messages=messages)
    return _fold(prompt) if isinstance(prompt, str) else prompt


def _fold_message(message: Message) -> Message:
    if message.media or any(part.native for part in message.parts):
        return message
    others = [part for part in message.parts if not isinstance(part, Text)]
    return replace(message, parts=[Text(_fold(message.content)), *others], is_list=False)


def _fold(text: str) -> str:
    return " ".join(text.casefold().split())
