"""Pass rates, compile times and mask times over MaskBench.

python scripts/bench/maskbench.py maskbench.jsonl.gz -m MODEL
python scripts/bench/maskbench.py JSON-Schema-Test-Suite/tests/draft2020-12
"""

import argparse
import gzip
import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

import jaxir
from jaxir.api.backends import choose_backend
from jaxir.errors import SchemaError
from jaxir.ops.grammar import Tables, advance, initial_state, mask
from jaxir.schema import Grammar, Vocabulary
from jaxir.text.tokenizer import Tokenizer

TOOLS = ("Glaive", "BFCL", "MCP")
STEPS = 128


class Sample(NamedTuple):
    schema: Any
    grammar: Grammar
    ids: list[int]


def read(path: Path) -> list[dict[str, Any]]:
    if path.is_dir():
        return [case for file in sorted(path.glob("*.json")) for case in json.loads(file.read_bytes())]
    data = path.read_bytes()
    return [
        json.loads(line) for line in (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()
    ]


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def report_passes(cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Compile every schema and try its instances. Returns the cases that pass."""
    passed, seconds, refused, unsound = [], [], 0, 0
    checked = saved = 0
    for case in cases:
        start = time.perf_counter()
        try:
            grammar = Grammar.from_schema(case["schema"])
        except SchemaError:
            refused += 1
            continue
        finally:
            seconds.append(time.perf_counter() - start)
        wrong = [
            test["valid"] for test in case["tests"] if grammar.accepts(compact(test["data"])) != test["valid"]
        ]
        unsound += wrong.count(False)
        if not wrong:
            passed.append(case)
            checked += grammar._checked
            invalid = [compact(test["data"]) for test in case["tests"] if not test["valid"]]
            saved += any(grammar._allows(text.encode()) for text in invalid)
    for title, prefixes in ("all", ""), ("tool", TOOLS):
        good, total = (
            sum(case.get("name", "").startswith(prefixes) for case in part) for part in (passed, cases)
        )
        if total:
            print(f"{title} schemas: {good} of {total} pass ({good / total:.1%})")
    print(f"by masks alone: {len(passed) - checked}; with the check of finished values: {checked}")
    print(f"of those, with an invalid instance that only the check rejects: {saved}")
    print(f"refused: {refused}; invalid instances accepted: {unsound}")
    print(f"compile: median {statistics.median(seconds) * 1e3:.1f} ms, worst {max(seconds):.1f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory: {peak / 1e6:.0f} MB")
    return passed


def samples(cases: list[dict[str, Any]], tokenizer: Tokenizer, count: int) -> Iterator[Sample]:
    valid = [(case["schema"], test["data"]) for case in cases for test in case["tests"][:1] if test["valid"]]
    for schema, data in random.Random(0).sample(valid, min(count, len(valid))):
        yield Sample(schema, Grammar.from_schema(schema), tokenizer.encode(compact(data))[:STEPS])


@jax.jit
def replay(tables: Tables, ids: Int[Array, "batch steps"], steps: int) -> Bool[Array, "batch vocab"]:
    """Mask and advance for each token in one loop, as decoding does. Short rows start again."""

    backend = choose_backend("fast")

    def body(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, tokens = carry[0], ids[:, index]
        return jnp.where(tokens[:, None] < 0, 0, advance(tables, state, tokens, backend)), mask(
            tables, state, backend
        )

    blank = jnp.zeros((len(ids), len(tables.tokens.length)), bool)
    return jax.lax.fori_loop(0, steps, body, (initial_state(len(ids)), blank))[1]


def device_seconds(vocabulary: Vocabulary, rows: list[Sample]) -> tuple[float, int]:
    ids = np.array([np.resize([*row.ids, -1], STEPS) for row in rows], np.int32)
    tables, steps = vocabulary.stack([row.grammar for row in rows]), max(len(row.ids) for row in rows)
    replay(tables, ids, 1).block_until_ready()
    start = time.perf_counter()
    replay(tables, ids, steps).block_until_ready()
    return time.perf_counter() - start, steps


def peer_seconds(tokenizer: Tokenizer, texts: list[bytes], rows: list[Sample]) -> Iterator[tuple[float, int]]:
    import llguidance

    class Wrapped:
        tokens, bos_token_id, eos_token_id = texts, None, min(tokenizer.end_ids)
        special_token_ids = sorted(tokenizer.end_ids)

        def __call__(self, text: str) -> list[int]:
            return tokenizer.encode(text)

    wrapped = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Wrapped()))
    for row in rows:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(row.schema))
        matcher = llguidance.LLMatcher(wrapped, grammar, log_level=0)
        start = time.perf_counter()
        for token in row.ids:
            matcher.compute_bitmask()
            matcher.consume_token(token)
        if not matcher.is_error():
            yield time.perf_counter() - start, len(row.ids)


def report_time(title: str, runs: list[tuple[float, int]]) -> None:
    mean = sum(seconds for seconds, _ in runs) / sum(steps for _, steps in runs)
    each = [seconds / steps * 1e3 for seconds, steps in runs]
    print(f"{title}: mean {mean * 1e3:.3f} ms, median {statistics.median(each):.3f}, worst {max(each):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", type=Path, help="a .jsonl or .jsonl.gz of schemas and tests, or a folder of .json"
    )
    parser.add_argument("-m", "--model", help="the model over whose vocabulary masks are timed")
    parser.add_argument("--timed", type=int, default=96, help="how many schemas to time masks on")
    arguments = parser.parse_args()
    passed = report_passes(read(arguments.cases))
    if not arguments.model:
        return

    tokenizer = jaxir.load_tokenizer(arguments.model)
    texts = [tokenizer.token_bytes(token) for token in range(len(tokenizer))]
    controls = [token for token in range(len(texts)) if not tokenizer.decode([token], special=False)]
    vocabulary = Vocabulary(texts, controls, tokenizer.end_ids, len(texts))
    rows = list(samples(passed, tokenizer, arguments.timed))
    print(f"mask and advance, a step, over {len(rows)} schemas and {len(texts)} tokens")
    for size in 1, 8:
        if batches := [rows[i : i + size] for i in range(0, len(rows) - size + 1, size)]:
            report_time(f"  jaxir, batch of {size}", [device_seconds(vocabulary, batch) for batch in batches])
    if find_spec("llguidance") and (runs := list(peer_seconds(tokenizer, texts, rows))):
        report_time("  llguidance, one row", runs)


if __name__ == "__main__":
    main()
