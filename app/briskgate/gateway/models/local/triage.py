"""Decides whether a question needs a tool, for a model that is poor at choosing as it writes.

That is one whose template has no tools, or only tells of them and has it think. Left to choose
between a call and prose, it is often wrong both ways. It is far better at choosing among tools.
So it is made to begin a call, with one more tool on offer that stands for prose. The request then
runs as one that must call, or as one with no tools.
"""

import json
from collections.abc import Callable

from msgspec.structs import replace

from briskgate.chat.messages import Tool
from briskgate.gateway.models.backend import Job, Triaged
from briskgate.gateway.models.local.sequences import probe_sequence
from briskgate.gateway.prompt.encoder import Encoder
from briskgate.gateway.prompt.structure.fallback import FEW_TOOLS_CHARACTERS
from briskgate.gateway.prompt.structure.lark import text
from briskgate.gateway.request import Output, Request
from briskgate.pool.dispatch import Dispatcher
from briskgate.pool.in_flight import TokenQueue
from briskgate.protocol import Generate, Grammar

PROSE_NAME = "chat"
PROSE_DESCRIPTION = (
    "Reply to the user directly. Use this for greetings, general knowledge, advice, maths and "
    "writing, and whenever no other tool fits."
)
PROSE_PARAMETERS = {
    "type": "object",
    "properties": {"reply": {"type": "string", "description": "Your reply"}},
    "required": ["reply"],
}


def needs_triage(encoder: Encoder, request: Request) -> bool:
    """Any model that has just had a result decides for itself.
    A long list of tools stays in the prompt, where the next request will look for it."""
    template = encoder.template
    chat = request.chat
    return bool(
        request.output.callable
        and not request.output.is_constrained
        and chat
        and chat.opens_reply
        and chat.messages
        and chat.messages[-1].role == "user"
        and sum(len(t.description + t.parameters) for t in chat.tools) <= FEW_TOOLS_CHARACTERS
        and (
            not (template.has_tools or template.thoughts.syntax) or _thinks_amiss(encoder, request)
        )
    )


def _thinks_amiss(encoder: Encoder, request: Request) -> bool:
    """After a thought, SmolLM3 calls tools even when it has concluded that it needs none."""
    template = encoder.template
    if not (template.is_told_by_example and template.thoughts.variables_for("none")):
        return False
    return encoder.may_think(request)


def with_prose_tool(encoder: Encoder, request: Request) -> Request:
    """It comes first, since a model in doubt takes the first. No thought precedes the choice."""
    if not (chat := request.chat):
        return request
    name = PROSE_NAME
    while any(tool.name == name for tool in chat.tools):
        name += "_"
    prose = Tool(name, PROSE_DESCRIPTION, json.dumps(PROSE_PARAMETERS), is_strict=False)
    if encoder.template.thoughts.syntax:
        off = encoder.template.thoughts.variables_for("none")
        chat = replace(chat, variables=json.dumps(json.loads(chat.variables or "{}") | off))
    return replace(request, prompts=[replace(chat, tools=[prose, *chat.tools])])


async def triage(
    encoder: Encoder,
    dispatcher: Dispatcher,
    job: Job,
    budget: int,
    for_workers: Callable[[Generate], Generate],
) -> Job:
    offered = with_prose_tool(encoder, job.request)
    (prompt,) = await encoder.encode(offered, budget)
    opening = encoder.template.call_syntax.opening
    tokens = prompt.ids + encoder.tokens_of(opening)
    prose = f'{offered.tools[0].name}"'
    if len(tokens) + len(prose) >= encoder.facts.context:  # no call could be finished either
        return job

    names = [prose, *(f'{name}"' for name in offered.output.callable)]
    grammar = Grammar(f"start: {' | '.join(map(text, names))}")
    sequence = for_workers(probe_sequence(encoder, job, tokens, grammar, max_tokens=len(prose)))
    listener = TokenQueue()
    dispatcher.check_room(job.scope, 1, may_wait=not job.has_fallback)
    dispatcher.submit(sequence, listener)
    try:
        name = b""
        while True:
            token = await listener.next()
            name += encoder.tokenizer.pieces.text(token.token)
            if sum(each.encode().startswith(name) for each in names) < 2 or token.last:
                break
    finally:
        dispatcher.cancel(sequence.id)
        listener.note_stages()

    triaged = Triaged(tokens, token.cached_tokens, token.restored_tokens)
    if not (prose.encode().startswith(name) and (chat := job.request.chat)):
        chosen = replace(offered.output, is_call_chosen=True)
        if encoder.template.thoughts.syntax:
            triaged = triaged._replace(is_apart=True)
            offered = job.request
        return job._replace(request=replace(offered, output=chosen), triaged=triaged)
    plain = replace(job.request, prompts=[replace(chat, tools=[])], output=Output())
    return job._replace(request=plain, triaged=triaged._replace(is_apart=True))
