"""Compiles cheap schemas at once, and costly ones in other processes.

A costly one makes millions of objects, and Python would stop every thread while it freed them.
"""

import base64
import json
import threading
import zlib
from contextlib import suppress
from functools import lru_cache

import numpy as np

from jaxir.errors import JaxirError, SchemaError
from jaxir.ops.grammar.layout import COLUMNS
from jaxir.schema import Syntax
from jaxir.schema.building import Compiled, compile_syntax
from jaxir.schema.limits import MAX_STEPS, AllowanceError, blame, compiling, spend
from jaxir.serve.turns import Turns
from jaxir.workers import WorkerProcess, answer_lines

_STEPS_HERE = 150_000
_STEPS_APART = 2_000_000, MAX_STEPS  # a process for each, so that a large schema waits for no huge one


class Compiler:
    def __init__(self, turns: Turns, most_rows: int) -> None:
        self._turns, self._most_rows = turns, most_rows
        self._workers = [
            (steps, threading.Lock(), WorkerProcess("compiles schemas", "-m", __name__))
            for steps in _STEPS_APART
        ]

    def __call__(self, syntax: Syntax | str, whitespace: bool) -> Compiled:
        with suppress(AllowanceError):
            return compile_syntax(syntax, whitespace, _STEPS_HERE, self._most_rows - 1)
        described = _as_json([syntax, whitespace])
        for steps, lock, worker in self._workers:
            with self._turns.away(lock):
                reply = worker.ask(f"[{described}, {steps}, {self._most_rows - 1}]")
            if reply:
                break
        if "error" in reply:
            raise SchemaError(reply["error"])
        check_rows(reply["rows"], self._most_rows)
        table = np.frombuffer(zlib.decompress(base64.b64decode(reply["table"])), np.int32)
        return Compiled(table.reshape(-1, COLUMNS), reply["checked"])


def check_rows(rows: int, most: int) -> None:
    if rows > most:
        raise JaxirError(f"the schema compiles to {rows:,} states, and this server allows {most:,}")


def _as_json(value: object) -> str:
    """Under the compiler's limit, since a part that a format shares is written out each time."""
    pieces = []
    with compiling(), blame("the schema at #"):
        for piece in json.JSONEncoder().iterencode(value):
            spend(len(piece) // 16 or 1)
            pieces.append(piece)
    return "".join(pieces)


@lru_cache(8)  # many clients may send the same one at once
def _answer(line: str) -> str:
    """Null if the allowance ran out."""
    (syntax, whitespace), allowance, most_rows = json.loads(line)
    try:
        table, checked = compile_syntax(syntax, whitespace, allowance, most_rows)
    except AllowanceError:
        return json.dumps(None)
    except SchemaError as error:
        return json.dumps({"error": str(error)})
    packed = base64.b64encode(zlib.compress(table.data, 1)).decode()
    return json.dumps({"rows": len(table), "table": packed, "checked": checked})


if __name__ == "__main__":
    answer_lines(_answer)
