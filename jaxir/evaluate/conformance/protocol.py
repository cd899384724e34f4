"""JSON Lines in, JSON Lines out, with tensors as hex."""

import json
import traceback
from collections.abc import Iterable
from typing import Any, TextIO

import numpy as np

from jaxir.errors import JaxirError
from jaxir.evaluate.conformance.adapter import METHODS, Adapter


def serve(requests: Iterable[bytes], replies: TextIO) -> None:
    """Answer each request in turn. No request can end the conversation."""
    adapter = Adapter()
    for line in requests:
        if line.strip():
            print(json.dumps(answer(adapter, line), default=_encode), file=replies, flush=True)


def answer(adapter: Adapter, line: bytes) -> dict[str, Any]:
    number = None
    try:
        request = json.loads(line, object_hook=_decode)
        number, method = request.get("id"), request["method"]
        if method not in METHODS:
            return {"id": number, "skip": f"there is no method {method!r}"}
        return {"id": number, "result": getattr(adapter, method)(**request.get("params") or {})}
    except JaxirError as error:
        return {"id": number, "error": str(error)}
    except Exception as error:  # a malformed request, or a fault of ours: the case fails, the run goes on
        traceback.print_exc()
        return {"id": number, "error": f"{type(error).__name__}: {error}"}


def _decode(members: dict[str, Any]) -> Any:
    if members.keys() != {"shape", "f32"}:
        return members
    return np.frombuffer(bytes.fromhex(members["f32"]), ">f4").astype(np.float32).reshape(members["shape"])


def _encode(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), "f32": np.asarray(array).astype(">f4").tobytes().hex()}
