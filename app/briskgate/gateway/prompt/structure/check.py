"""The checker's process: for each grammar on stdin, what is wrong with it. Both are JSON lines."""

import contextlib
import json
import re
import resource
import signal
import sys

from llguidance import LLMatcher

MEMORY_BYTES = 2**30
ORPHAN_SECONDS = 30  # by then the gateway would have killed it, had the gateway lived


def find_problem(grammar: str) -> str:
    error = LLMatcher.validate_grammar(grammar)
    cause = re.split(r"\n +1 \| ", error)[0].rpartition("failed to compile JSON schema: ")[2]
    return " ".join(cause.split())[:400]


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        signal.alarm(ORPHAN_SECONDS)
        print(json.dumps(find_problem(json.loads(line))), flush=True)
        signal.alarm(0)
