"""What is sent to the workers for a request."""

import itertools
import secrets
from collections.abc import Iterator

from msgspec.structs import replace

from briskgate.chat.messages import Chat
from briskgate.engine.blocks import common_length
from briskgate.errors import InvalidRequestError
from briskgate.gateway.models.backend import Job
from briskgate.gateway.prompt.encoder import EncodedPrompt, Encoder
from briskgate.gateway.prompt.pooling_encoder import EncodedText
from briskgate.gateway.request import Prompt
from briskgate.hashing import digest
from briskgate.protocol import Generate, Grammar, Sampling, Texts

MAX_REPLY_ENTRIES = 4_000_000  # tokens and their alternatives, over all choices

_ids = itertools.count()


def reply_sequences(
    encoder: Encoder,
    job: Job,
    prompts: list[EncodedPrompt],
    grammar: Grammar | None,
    prediction: list[int],
) -> list[Generate]:
    """One for each choice."""
    request = job.request
    sampling = encoder.sampling(request)
    context = encoder.facts.context
    most_tokens = context if request.max_tokens is None else max(request.max_tokens, 1)
    thinking = encoder.thinking(request, prompts[0].thought, job.due)
    outline = encoder.outline(request, prompts[0].section, job.due)
    public = [common_length(prompt.ids, encoder.system_tokens) for prompt in prompts]
    sequences = [
        Generate(
            id=next(_ids),
            prompt=prompt,
            max_tokens=min(most_tokens, context - len(prompt)),
            end_tokens=encoder.end_tokens,
            seed=_choice_seed(request.seed, choice),
            sampling=sampling,
            scope=job.scope,
            epoch=job.epoch,
            public_tokens=public_tokens,
            grammar=grammar,
            thinking=thinking,
            outline=outline,
            scores_prompt=request.scores_prompt,
            priority=job.priority,
            start_by=None if choice else job.due,  # the others wait for the first one's prompt
            prediction=prediction,
            tool_steps=_tool_steps(request.prompts[0]),
            may_store=job.policy.write,
        )
        for (prompt, *_), public_tokens in zip(prompts, public, strict=True)
        for choice in range(request.n)
    ]
    tokens = sum(each.max_tokens + len(each.prompt) * each.scores_prompt for each in sequences)
    entries = tokens * (1 + (sampling.logprobs or 0))
    if entries > MAX_REPLY_ENTRIES:
        raise InvalidRequestError(
            f"This reply could hold {entries:,} tokens and logprobs, and the limit is "
            f"{MAX_REPLY_ENTRIES:,}. Lower max_tokens or n.",
            param="max_tokens",
        )
    return sequences


def prefill_sequence(encoder: Encoder, prompt: list[int], job: Job | None) -> Generate:
    """With no job it has no scope, and every tenant shares it."""
    return Generate(
        id=next(_ids),
        prompt=prompt,
        max_tokens=1,
        end_tokens=encoder.end_tokens,
        seed=0,
        sampling=Sampling(),
        scope=job.scope if job else "",
        epoch=job.epoch if job else 0,
        public_tokens=common_length(prompt, encoder.system_tokens),
        is_spare=job is not None,
        may_store=job is not None and job.policy.write,
    )


def probe_sequence(
    encoder: Encoder, job: Job, prompt: list[int], grammar: Grammar, max_tokens: int
) -> Generate:
    """A greedy choice that the gateway asks for itself, on the way to a job's reply."""
    return replace(
        prefill_sequence(encoder, prompt, job),
        is_spare=False,
        end_tokens=[],
        max_tokens=max_tokens,
        grammar=grammar,
        priority=job.priority,
    )


def warming_sequence(encoder: Encoder) -> Generate:
    """Computes the model's system prompt."""
    return prefill_sequence(encoder, encoder.system_tokens, None)


def pooling_sequences(texts: list[EncodedText], scope: str, step_tokens: int) -> Iterator[Generate]:
    """Each holds as many of the texts, in order, as one step takes."""
    batch: list[EncodedText] = []
    tokens = 0
    for text in texts:
        if batch and tokens + len(text.ids) > step_tokens:
            yield _pooling_sequence(batch, scope)
            batch = []
            tokens = 0
        batch.append(text)
        tokens += len(text.ids)
    yield _pooling_sequence(batch, scope)


def _pooling_sequence(batch: list[EncodedText], scope: str) -> Generate:
    return Generate(
        id=next(_ids),
        prompt=[id_ for text in batch for id_ in text.ids],
        texts=Texts([len(text.ids) for text in batch], [t for text in batch for t in text.types]),
        max_tokens=1,
        end_tokens=[],
        seed=0,
        sampling=Sampling(),
        scope=scope,
    )


def _tool_steps(prompt: Prompt) -> int:
    messages = prompt.messages if isinstance(prompt, Chat) else []
    since_question = itertools.takewhile(lambda each: each.role != "user", reversed(messages))
    return sum(each.role == "assistant" for each in since_question)


def _choice_seed(seed: int | None, choice: int) -> int:
    return secrets.randbits(64) if seed is None else int(digest(seed, choice)[:16], 16)
