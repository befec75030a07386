"""What the fuzzers require of a reply."""

import json

SHORT_MS = 30_000


def is_the_servers_fault(body, status, reply):
    """The one 5xx that a request can ask for is the refusal of a short deadline."""
    if status == 503 and json.loads(reply)["error"].get("code") == "deadline_unreachable":
        return json.loads(body)["early_stop"]["deadline_ms"] >= SHORT_MS
    return status >= 500
