"""Schemathesis loads this into its own process."""

import schemathesis

from tests.support.fuzz_checks import is_the_servers_fault


@schemathesis.check
def not_the_servers_fault(_context, response, _case):
    sent = response.request.body
    assert not is_the_servers_fault(sent, response.status_code, response.content), response.text
