"""How a model that workers run takes a request, in whichever process that arrives."""

from msgspec.structs import replace

from briskgate.chat.messages import Message
from briskgate.chat.reading import text_refusal
from briskgate.errors import InvalidRequestError
from briskgate.gateway.models.backend import Backend, Encoded
from briskgate.gateway.pooling import EmbedRequest
from briskgate.gateway.request import Request, effort_covering


class OnWorkers(Backend[Encoded]):
    def refusal(self, request: Request, *, is_fallback: bool) -> InvalidRequestError | None:
        """Fields that are not known are ignored, and a provider's own tools are left out."""
        for need in request.origin.needs if request.origin else ():
            if need.kind == "field":
                return need.refusal(self.name)
        if request.origin and (params := request.origin.params("content")):
            messages = request.chat.system + request.chat.messages if request.chat else []
            return text_refusal(messages, params[0])
        return None

    def with_defaults(self, request: Request) -> Request:
        if budget := request.reasoning_budget:
            effort = request.reasoning_effort or effort_covering(budget)
            stop = replace(request.stop, reasoning_tokens=request.stop.reasoning_tokens or budget)
            request = replace(request, reasoning_effort=effort, stop=stop)
        return super().with_defaults(request)

    def deciding_part(self, request: Request) -> Request:
        """No worker reads how the client wrote it."""
        prompts = request.prompts
        if chat := request.chat:
            system = list(map(Message.neutral, chat.system))
            prompts = [
                replace(chat, system=system, messages=list(map(Message.neutral, chat.messages)))
            ]
        output = replace(request.output, is_strict=None, schema_name="", schema_description=None)
        return replace(request, prompts=prompts, output=output, origin=None)

    def deciding_options(self, request: EmbedRequest) -> EmbedRequest:
        return replace(request, native="")
