"""What the server is told, and its refusals."""

from dataclasses import dataclass, field
from pathlib import Path

from jaxir.api.openai_format import Json


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = field(repr=False)
    max_batch: int
    max_queue: int
    max_n: int
    max_body_bytes: int
    max_schema_bytes: int
    grammar_rows: int
    max_upload_bytes: int
    max_audio_seconds: int


def name_of(source: str) -> str:
    """A model's hub name, or its file's without the path."""
    return Path(source).resolve().name if Path(source).exists() else source


class HttpError(Exception):
    """A reply in OpenAI's error shape."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def body(self) -> Json:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}
