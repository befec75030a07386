"""What the fuzzers require of a reply. Schemathesis loads this as its hooks."""

import json

import schemathesis

SHORT_MS = 30_000


def is_the_servers_fault(body, status, reply):
    """The one 5xx that a request can ask for is the refusal of a short deadline."""
    if status == 503 and json.loads(reply)["error"].get("code") == "deadline_unreachable":
        return json.loads(body)["early_stop"]["deadline_ms"] >= SHORT_MS
    return status >= 500


@schemathesis.check
def not_the_servers_fault(_context, response, _case):
    sent = response.request.body
    assert not is_the_servers_fault(sent, response.status_code, response.content), response.text
