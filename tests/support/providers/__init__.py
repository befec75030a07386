"""Strict stand-ins for hosted APIs. Each checks what it is sent against its maker's SDK and its
documented rules, and answers as a test plans."""

from tests.support.providers.chat import ChatUpstream
from tests.support.providers.gemini import GeminiUpstream
from tests.support.providers.messages import MessagesUpstream
from tests.support.providers.responses import ResponsesUpstream

UPSTREAMS = {
    each.api: each for each in (ChatUpstream, ResponsesUpstream, MessagesUpstream, GeminiUpstream)
}
