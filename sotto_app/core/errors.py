"""The one shape in which a request or a run fails."""

from dataclasses import dataclass

from sotto_app.core.messages import Json

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}


@dataclass(frozen=True, slots=True)
class Problem:
    """What went wrong, in the terms of OpenAI's error body."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None
    kind: str | None = None
    retry_after: str | None = None

    def as_openai_error(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = self.kind or _KINDS.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


class SottoError(Exception):
    """An exception that carries a `Problem`, built from the same arguments."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        kind: str | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.problem = Problem(message, status, param, code, kind, retry_after)


class RequestError(SottoError):
    """Sotto will not serve this request."""


class UpstreamError(SottoError):
    """A call to a model failed."""
