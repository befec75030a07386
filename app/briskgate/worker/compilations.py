"""Compiles grammars off the main thread, each once for all of a scope's requests that wait."""

import asyncio
from collections.abc import Callable
from functools import partial

from llguidance import LLMatcher

from briskgate.fairness import FairSemaphore
from briskgate.runners.constraint import GrammarError, Grammars
from briskgate.worker.background import Background

Compiled = LLMatcher | GrammarError
OnCompiled = Callable[[Compiled], None]


class Compilations:
    def __init__(self, grammars: Grammars, background: Background) -> None:
        self._grammars = grammars
        self._background = background
        self._waiting: dict[tuple[str, str], list[OnCompiled]] = {}  # by scope and grammar
        self._threads = FairSemaphore(1)

    def ask(self, scope: str, lark: str, on_compiled: OnCompiled) -> None:
        """It is called on the main thread: at once if the grammar is kept, or between steps."""
        if compiled := self._grammars.compiled[scope].get(lark):
            on_compiled(compiled)
        elif (scope, lark) in self._waiting:
            self._waiting[scope, lark].append(on_compiled)
        else:
            self._waiting[scope, lark] = [on_compiled]
            self._background.start(self._compile(scope, lark), is_awaited=True)

    async def _compile(self, scope: str, lark: str) -> None:
        result: Compiled
        try:
            async with self._threads.turn(scope):
                result = await asyncio.to_thread(self._grammars.compile, lark)
        except GrammarError as error:
            result = error
        self._background.between_steps(partial(self._hand_out, scope, lark, result))

    def _hand_out(self, scope: str, lark: str, result: Compiled) -> None:
        if not isinstance(result, GrammarError):
            self._grammars.compiled[scope][lark] = result
        for on_compiled in self._waiting.pop((scope, lark)):
            on_compiled(result)
