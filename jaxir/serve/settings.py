"""What the server is told, and its refusals."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from jaxir.api.openai_format import Json
from jaxir.errors import JaxirError

ANY = "*"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_TOO_LONG = "prompt is too long"  # the words on which Anthropic's clients shorten a conversation
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class Access:
    address: str
    key: str | None = field(repr=False)
    origins: list[str]
    hosts: list[str]

    @staticmethod
    def parse(address: str, key: str | None, origins: list[str], hosts: list[str]) -> "Access":
        if key is not None and not key.strip():
            raise JaxirError("--api-key is empty, which would leave the server open")
        for host in hosts:
            if host != ANY and not host_name(host):
                raise JaxirError(f"--allow-host takes a name such as llm.example.com, or *, not {host!r}")
        names = [host_name(host) or ANY for host in hosts]
        return Access(address, key and key.strip(), list(map(_origin, origins)), names)


def host_name(host: str) -> str:
    """What a `Host` header names, without the port. Empty if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found[1] or found[2] if found else ""


def _origin(given: str) -> str:
    """As a browser spells it."""
    if given in (ANY, "null"):
        return given
    with suppress(ValueError):
        scheme, host, *rest = urlsplit(given.lower().removesuffix("/"))
        if scheme and host_name(host) and not any(rest):
            return f"{scheme}://{host.removesuffix(_USUAL_PORTS.get(scheme, ''))}"
    raise JaxirError(f"--allow-origin takes an origin such as http://localhost:3000, or *, not {given!r}")


@dataclass(frozen=True)
class Settings:
    name: str
    access: Access
    max_batch: int
    max_queue: int
    max_n: int
    max_body_bytes: int
    max_schema_bytes: int
    grammar_rows: int
    max_upload_bytes: int
    max_audio_seconds: int
    compile_first: bool


def name_of(source: str) -> str:
    """A model's hub name, or its file's without the path."""
    return Path(source).resolve().name if Path(source).exists() else source


class HttpError(Exception):
    """A refusal or a failure. `body` has OpenAI's shape."""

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
    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        message = str(self)
        if self.code == "context_length_exceeded" and _TOO_LONG not in message:
            message = f"{_TOO_LONG}: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}
