"""What is sent to the workers for a request."""

import itertools
import secrets

from briskgate.engine.blocks import common_length
from briskgate.errors import InvalidRequestError
from briskgate.gateway.models.backend import Order
from briskgate.gateway.models.local.model import Model
from briskgate.hashing import digest
from briskgate.protocol import Generate, Grammar, Sampling

MAX_REPLY_ENTRIES = 4_000_000  # tokens and their alternatives, over all choices

_ids = itertools.count()


def reply_jobs(
    model: Model,
    order: Order,
    prompts: list[list[int]],
    grammar: Grammar | None,
    prediction: list[int],
) -> list[Generate]:
    request, sampling = order.request, model.sampling(order.request)
    context = model.facts.context
    jobs = [
        Generate(
            id=next(_ids),
            prompt=prompt,
            max_tokens=min(request.max_tokens or context, context - len(prompt)),
            end_tokens=model.end_tokens,
            seed=_choice_seed(request.seed, choice),
            sampling=sampling,
            scope=order.scope,
            public_tokens=common_length(prompt, model.system_tokens),
            grammar=grammar,
            priority=order.priority,
            start_by=None if choice else order.due,  # the others wait for the first one's prompt
            prediction=prediction,
            may_index=order.policy.write,
        )
        for prompt in prompts
        for choice in range(request.n)
    ]
    entries = sum(job.max_tokens for job in jobs) * (1 + (sampling.logprobs or 0))
    if entries > MAX_REPLY_ENTRIES:
        raise InvalidRequestError(
            f"This reply could hold {entries:,} tokens and logprobs, and the limit is "
            f"{MAX_REPLY_ENTRIES:,}. Lower max_tokens or n.",
            param="max_tokens",
        )
    return jobs


def prefill_job(model: Model, scope: str, prompt: list[int]) -> Generate:
    return Generate(
        id=next(_ids),
        prompt=prompt,
        max_tokens=1,
        end_tokens=[],
        seed=0,
        sampling=Sampling(),
        scope=scope,
        public_tokens=common_length(prompt, model.system_tokens),
        is_spare=bool(scope),
    )


def warming_job(model: Model) -> Generate:
    """The only job that has no scope."""
    return prefill_job(model, "", model.system_tokens)


def _choice_seed(seed: int | None, choice: int) -> int:
    return secrets.randbits(64) if seed is None else int(digest(seed, choice)[:16], 16)
