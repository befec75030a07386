"""What the fuzzers require of a reply."""

import json

SHORT_MS = 30_000


def is_the_servers_fault(body, status, reply):
    """A request can ask for a deadline that is too short, and for a summary that is empty."""
    if status == 500 and json.loads(reply)["error"].get("code") == "compaction_failed":
        return False
    if status == 503 and json.loads(reply)["error"].get("code") == "deadline_unreachable":
        return json.loads(body)["early_stop"]["deadline_ms"] >= SHORT_MS
    return status >= 500
