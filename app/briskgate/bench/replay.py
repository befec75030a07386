"""Replays labelled questions through the semantic cache's own index and guards."""

import base64
import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import httpx

from briskgate.errors import StartupError
from briskgate.gateway.cache.semantic.cache import MAX_CHARACTERS
from briskgate.gateway.cache.semantic.index import QuestionIndex, nearest, tags_of
from briskgate.gateway.cache.semantic.question import Question, rank_matches
from briskgate.gateway.cache.semantic.wording import read_wording
from briskgate.progress import progress


class Labelled(NamedTuple):
    text: str
    label: str


class Hit(NamedTuple):
    asked: Labelled
    answered: Labelled  # the earlier question, whose reply it would get
    similarity: float

    @property
    def is_wrong(self) -> bool:
        return self.asked.label != self.answered.label


def encode(url: str, texts: Sequence[str]) -> list[Question | None]:
    """On a server of one embedding model. A text that is too long to be cached gives None."""
    with (
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        progress("Encoding", len(texts), "questions") as bar,
    ):
        questions = []
        for text in texts:
            questions.append(_encode_one(http, text) if len(text) <= MAX_CHARACTERS else None)
            bar.update()
    return questions


def replay(
    labelled: Sequence[Labelled], questions: Sequence[Question | None], threshold: float
) -> Iterator[Hit]:
    """From an empty cache in which nothing expires. As in a server, only a miss is stored."""
    index = QuestionIndex(math.inf, math.inf)
    stored: dict[str, Question] = {}
    for place, question in enumerate(questions):
        if not question:
            continue
        related = index.related(tags_of(question.context, question.wording))
        earlier = {key: stored[key] for key in nearest(related, question)}
        crowding = index.crowding(question) if earlier else 1
        matches = rank_matches(question, earlier, threshold, crowding)
        if match := next((each for each in matches if not each.objection), None):
            yield Hit(labelled[place], labelled[int(match.key)], match.similarity)
        else:
            stored[str(place)] = question
            index.add(str(place), question)


def interval(count: float, total: float) -> tuple[float, float]:
    """Wilson's 95% confidence interval for a share."""
    z = NormalDist().inv_cdf(0.975)
    centre = count + z**2 / 2
    spread = z * math.sqrt(count * (total - count) / total + z**2 / 4)
    return max(0, (centre - spread) / (total + z**2)), min(1, (centre + spread) / (total + z**2))


def _encode_one(http: httpx.Client, text: str) -> Question | None:
    answer = http.post("embeddings", json={"input": text, "encoding_format": "base64"}).json()
    if not (error := answer.get("error")):
        vector = base64.b64decode(answer["data"][0]["embedding"])
        return Question.of("", read_wording(text), "", vector)
    if error["code"] != "context_length_exceeded":
        raise StartupError(error["message"])
    return None
