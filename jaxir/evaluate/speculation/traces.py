"""A record of every pass, which can be shown, and replayed through the verifier without the models."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxir.api.llm import LLM
from jaxir.checks import check_number, token_ids
from jaxir.engine.speculation.pace import Round
from jaxir.engine.speculation.policy import TREE_SIZES
from jaxir.errors import JaxirError
from jaxir.evaluate.speculation.runs import Pair
from jaxir.files import read_text, replacing
from jaxir.ops.tree import Tree, pick
from jaxir.ops.verify import Verdict, descend
from jaxir.trace.forward import check_parents

FORMAT, VERSION = "jaxir speculation trace", 1


class Trace(NamedTuple):
    pairs: list[Pair]
    texts: dict[int, str]
    """Of the tokens that occur."""
    clock: str

    @staticmethod
    def of(llm: LLM, pairs: list[Pair]) -> "Trace":
        tokenizer = llm.model.lexicon.usable_tokenizer
        ids = {token for pair in pairs for each in pair.rounds for token in each.tokens + each.emitted}
        known = sorted(token for token in ids if tokenizer and 0 <= token < len(tokenizer))
        return Trace(
            pairs,
            {t: llm.tokenizer.token_bytes(t).decode(errors="backslashreplace") for t in known},
            "measured",
        )


def record(trace: Trace, path: Path) -> None:
    pairs = [asdict(pair) | {"rounds": [each._asdict() for each in pair.rounds]} for pair in trace.pairs]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "clock": trace.clock,
        "texts": trace.texts,
        "pairs": pairs,
    }
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(document) + "\n", encoding="utf-8")


def replay(path: Path) -> Trace:
    """Read a trace, and check that the verifier, given the target's tokens, takes each pass as far."""
    try:
        document = json.loads(read_text(path))
        if document["format"] != FORMAT or document["version"] > VERSION:
            raise JaxirError(f"{path} is not a speculation trace of version {VERSION} or earlier")
        pairs = [
            Pair(**each | {"rounds": [Round(**r) for r in each["rounds"]]}) for each in document["pairs"]
        ]
        trace = Trace(
            pairs,
            {int(token): str(text) for token, text in document["texts"].items()},
            str(document["clock"]),
        )
        if not pairs:
            raise ValueError("it has no runs")
        for pair in pairs:
            _check(pair)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        if isinstance(error, JaxirError):
            raise
        raise JaxirError(f"{path} is not a speculation trace, or is damaged: {error!r}") from None
    return trace


def _check(pair: Pair) -> None:
    if not pair.rounds or not all(isinstance(each, str) for each in (pair.category, pair.policy)):
        raise ValueError("a run is empty or unnamed")
    for name in ("tokens", "seconds", "plain_tokens", "plain_seconds"):
        check_number(f"a trace's {name}", getattr(pair, name), 1e-12, 1e12)
    size, lanes = TREE_SIZES[-1], 1 << (len(pair.rounds) - 1).bit_length()
    tokens, parents, emitted = np.full((3, lanes, size + 1), -1, np.int32)
    for row, each in enumerate(pair.rounds):
        check_parents(each.parents)
        count = len(token_ids("a traced tree", each.tokens, 2**31))
        tokens[row, :count], parents[row, :count], emitted[row, : len(each.emitted)] = (
            each.tokens,
            each.parents,
            each.emitted,
        )
        np.array(each.chances, float).reshape(count)
    verdict = _descend(Tree._make([tokens, parents, (tokens >= 0).sum(1, dtype=np.int32)]), emitted)
    if (wrong := np.flatnonzero((np.asarray(verdict.tokens) != emitted).any(1))).size:
        raise JaxirError(f"pass {wrong[0] + 1} of the prompt {pair.name} does not replay: it leaves its tree")


@jax.jit
def _descend(tree: Tree, emitted: Int[Array, "rounds nodes"]) -> Verdict:
    def draw(depth: Int[Array, " rounds"], _: Array) -> tuple[Array, Array, Array]:
        return pick(emitted, depth), pick(emitted, depth + 1) != -1, depth + 1

    return descend(tree, draw, jnp.zeros(len(emitted), jnp.int32))[0]


def show(trace: Trace, passes: Sequence[int]) -> Iterator[str]:
    """The trees of these passes, counted from 1, of each policy's first prompt."""
    for pair in {each.policy: each for each in reversed(trace.pairs)}.values():
        for number in passes:
            if not 1 <= number <= len(pair.rounds):
                yield f"{pair.policy}: there is no pass {number}; the first prompt took {len(pair.rounds)}\n"
                continue
            seen = pair.rounds[number - 1]
            source = ", drafted by the grammar" if seen.by_grammar else ""
            yield "\n".join([f"{pair.policy}, pass {number}{source}", *_lines(seen, trace.texts), ""])


def _lines(seen: Round, texts: Mapping[int, str]) -> Iterator[str]:
    path = seen.path

    def name(token: int) -> str:
        return repr(texts[token]) if token in texts else f"#{token}"

    def below(parent: int, indent: str) -> Iterator[str]:
        children = [node for node, its in enumerate(seen.parents) if its == parent]
        for node in children:
            verdict = "accepted" if node in path else "rejected" if parent in path else "not reached"
            is_last = node == children[-1] and parent != path[-1]
            label = f"{indent}{'└─' if is_last else '├─'} {name(seen.tokens[node])}"
            yield f"{label:<44}{seen.chances[node]:5.2f}  {verdict}"
            yield from below(node, indent + ("   " if is_last else "│  "))
        if parent == path[-1]:
            yield f"{f'{indent}└─ {name(seen.emitted[-1])}':<51}drawn by the target"

    yield name(seen.tokens[0])
    yield from below(0, "")
