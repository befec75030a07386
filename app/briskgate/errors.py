"""The failures that users are told about. Anything else is a bug and keeps its traceback."""


class StartupError(Exception):
    """A command cannot do as it was asked. The message gives the cause and the fix."""


class UnsupportedModelError(StartupError):
    """The CPU kernels cannot run this model. The message is what they lack, as a noun phrase."""


class Float16OverflowError(StartupError):
    """The model's activations pass float16's range."""


def first_line(error: BaseException) -> str:
    """Of another library's message, for quoting in one of ours."""
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__


class RequestError(Exception):
    """A request cannot be answered. Subclasses say whose fault that is."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        forbid_retry: bool = False,
        retry_seconds: float = 1,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.retry_seconds = retry_seconds
        self.forbid_retry = forbid_retry  # OpenAI's clients repeat a 409 or a 5xx unless told

    def __reduce__(self) -> tuple[object, ...]:
        """For another process. Subclasses take other arguments than those that they keep."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class InvalidRequestError(RequestError):
    """The request is wrong, and would be wrong again."""


class UnknownKeyError(RequestError):
    """The API key is missing or wrong."""


class ForbiddenError(RequestError):
    """The API key does not allow this."""


class NotFoundError(RequestError):
    """There is no such model, or the tenant has no such conversation, item or response."""


class ConflictError(RequestError):
    """Another call changed the same thing."""


class TooLargeError(RequestError):
    """The body is over the limit."""


class OverloadedError(RequestError):
    """The queue is full."""


class UnavailableError(RequestError):
    """A worker or a store that the request needs is away for the moment."""


class TooLateError(RequestError):
    """The request cannot start within its deadline."""


class DamagedError(RequestError):
    """Something stored cannot be read."""


class GenerationError(RequestError):
    """An accepted request could not be finished."""


class UpstreamError(RequestError):
    """An upstream failed the request, in these words. The fault may be the request's own."""

    def __init__(
        self,
        message: str,
        status: int,
        *,
        param: str | None = None,
        code: str | None = None,
        forbid_retry: bool = False,
    ) -> None:
        super().__init__(message, param=param, code=code, forbid_retry=forbid_retry)
        self.status = status


def shutting_down() -> UnavailableError:
    return UnavailableError("The server is shutting down.", code="shutting_down")


def no_first_token(seconds: float) -> UnavailableError:
    return UnavailableError(f"No token came within {seconds:.3g} s.", code="first_token_timeout")


def queue_full(model: str) -> OverloadedError:
    return OverloadedError(f"The queue for {model} is full.", code="queue_full")


def too_busy(model: str, target_ms: float) -> OverloadedError:
    message = f"{model} is too busy to start within {target_ms:g} ms."
    return OverloadedError(message, code="latency_target")
