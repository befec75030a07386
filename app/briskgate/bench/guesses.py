"""A Briskgate's guessed tokens by source, read from its metrics."""

from collections import Counter

import httpx
from prometheus_client.parser import text_string_to_metric_families

COUNTS = {"briskgate_drafts_proposed": "proposed", "briskgate_drafts_accepted": "accepted"}
Guesses = Counter[tuple[str, str]]  # by source and count


async def read_guesses(http: httpx.AsyncClient) -> Guesses | None:
    """Since its start, over all models. None if its metrics are out of reach."""
    totals = Guesses()
    try:
        response = await http.get(http.base_url.join("../metrics"))
        for family in text_string_to_metric_families(response.raise_for_status().text):
            for sample in family.samples if family.name in COUNTS else ():
                totals[sample.labels["source"], COUNTS[family.name]] += int(sample.value)
    except (httpx.HTTPError, ValueError):
        return None
    return totals
