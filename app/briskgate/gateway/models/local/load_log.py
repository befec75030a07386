"""Tells the operator what a model's workers loaded."""

import logging

from briskgate.gateway.models.local.siblings import small_sibling
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import ModelFacts
from briskgate.settings import ModelEntry
from briskgate.settings.schema import MEGABYTE

log = logging.getLogger(__name__)


def log_load(name: str, workers: list[WorkerProcess], facts: ModelFacts) -> None:
    devices = ", ".join(dict.fromkeys(worker.facts.device for worker in workers if worker.facts))
    log.info(
        "Loaded %s on %s with the %s runner (%s): %s; %d x %d threads; context %d",
        *(name, devices, facts.runner, facts.kernels, _describe_weights(facts)),
        *(len(workers), facts.threads, facts.context),
    )
    if facts.draft:
        log.info("%s drafts for it: %s", facts.draft_model, _describe_weights(facts.draft))
    if facts.has_mtp:
        log.info("Its own MTP head drafts for it")


def suggest_draft(entry: ModelEntry, facts: ModelFacts) -> None:
    could_use_one = (
        entry.speculation and facts.batch_invariant and not (facts.draft or facts.has_mtp)
    )
    if could_use_one and (sibling := small_sibling(entry.model)):
        log.info(
            "%s is likely to give the same replies sooner with --draft-model %s",
            *(entry.served_name, sibling),
        )


def _describe_weights(facts: ModelFacts) -> str:
    sizes = (f"{name} {size / MEGABYTE:.1f} MB" for name, size in facts.weight_types.items())
    return ", ".join(sizes) + (f"; {facts.activations} activations" if facts.activations else "")
