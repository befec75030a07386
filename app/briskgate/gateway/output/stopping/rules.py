"""The rules that a request asks for."""

from briskgate.gateway.output.stopping.checker import Rule, StopChecker
from briskgate.gateway.output.stopping.deadline import DeadlineRule
from briskgate.gateway.output.stopping.regex import RegexRule, TimeBudget
from briskgate.gateway.output.stopping.repetition import RepetitionRule
from briskgate.gateway.output.stopping.sentences import SentenceRule
from briskgate.gateway.output.stopping.sequences import StopSequences
from briskgate.gateway.request import Request


class RequestStopChecker(StopChecker):
    """Applies a request's rules to one of its choices."""

    def __init__(self, request: Request, due: float | None, budget: TimeBudget) -> None:
        stop = request.stop
        rules: list[Rule] = [StopSequences(stop.sequences)] if stop.sequences else []
        if stop.sentences:
            rules.append(SentenceRule(stop.sentences))
        if stop.regex:
            rules.append(RegexRule(stop.regex, budget))
        if stop.repetition:
            rules.append(RepetitionRule())
        has_sentences = not request.output.is_constrained  # JSON has no good place to end
        self._deadline = DeadlineRule(due) if due and has_sentences else None
        super().__init__([*rules, self._deadline] if self._deadline else rules)

    def expire(self) -> str:
        """The last text, now that the deadline has come."""
        return self.finish(self._deadline.last_end() if self._deadline else None)
