"""What a caller may give as a drafter, and the checks on it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from jaxir.checks import shown, token_ids
from jaxir.errors import JaxirError
from jaxir.ops.tree import Tree
from jaxir.text.lexicon import Lexicon
from jaxir.trace.forward import check_parents

MTP = "mtp"
MAX_OFFERED = 4_096  # nodes from a function, before the policy cuts them down
_SPARE_TOKENS = 128  # that one of two vocabularies may add to the other

DraftFunction = Callable[[list[int]], Sequence[int] | tuple[Sequence[int], Sequence[int]]]
"""From a sequence's ids to a chain of tokens, or to tokens and their parents."""
RequestDraft = Literal["ngram", "mtp"] | DraftFunction | bool | None


def request_draft(given: Any) -> RequestDraft:
    if given is None or given is True:
        return None
    if given is False or callable(given) or (isinstance(given, str) and given in ("ngram", MTP)):
        return given
    raise JaxirError(
        f'draft must be "ngram", "mtp", a function, True or False, not {shown(given)}; '
        "give a draft model to load"
    )


def read_tree(offer: Any, vocab: int) -> tuple[list[int], list[int]]:
    """What a function returned, as tokens and parents."""
    is_tree = isinstance(offer, tuple) and len(offer) == 2 and all(hasattr(each, "__len__") for each in offer)
    tokens = offer[0] if is_tree else () if offer is None else offer
    if not hasattr(tokens, "__len__") or len(tokens) > MAX_OFFERED:
        raise JaxirError(f"a drafter must return a list of at most {MAX_OFFERED:,} ids, or (ids, parents)")
    tokens = token_ids("the draft", tokens, vocab)
    if not is_tree:
        return tokens, list(range(-1, len(tokens) - 1))
    parents = offer[1].tolist() if hasattr(offer[1], "tolist") else list(offer[1])
    if len(parents) != len(tokens):
        raise JaxirError(f"malformed tree: it has {len(tokens)} tokens and {len(parents)} parents")
    check_parents(parents)
    return tokens, parents


def prune(tokens: list[int], parents: list[int], depth: int, nodes: int) -> tuple[list[int], list[int]]:
    """The first nodes that are within the limits, renumbered to follow a root."""
    places, kept_tokens, kept_parents = {-1: (0, 0)}, [0], [-1]
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if len(kept_tokens) <= nodes and parent in places and places[parent][1] < depth:
            places[node] = len(kept_tokens), places[parent][1] + 1
            kept_tokens.append(token)
            kept_parents.append(places[parent][0])
    return kept_tokens, kept_parents


def host_tree(tokens: Sequence[int], parents: Sequence[int], size: int) -> Tree:
    """One row of `Drafting.given`."""
    nodes: Any = [np.resize(np.array(each, np.int32), size) for each in (tokens, parents)]
    count: Any = np.int32(len(tokens))
    return Tree(tokens=nodes[0], parents=nodes[1], count=count)


def check_vocabulary(target: Lexicon, draft: Lexicon) -> None:
    """Tokens are compared, not sizes: two models of a family often pad their outputs differently."""
    ours, theirs = _tokens(target), _tokens(draft)
    problem = "the draft model has another vocabulary"
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise JaxirError(
                f"{problem}: its token {token} is {theirs[token]!r}, and the target's is {ours[token]!r}"
            )
    if len(ours.keys() ^ theirs.keys()) > _SPARE_TOKENS:
        raise JaxirError(f"{problem}: {len(theirs):,} tokens, and the target has {len(ours):,}")


def _tokens(lexicon: Lexicon) -> dict[int, bytes]:
    """Where there is no tokenizer, ids stand for themselves."""
    tokenizer, padding = lexicon.usable_tokenizer, set(lexicon.padding_ids)
    ids = [token for token in range(lexicon._size) if token not in padding]
    return {token: tokenizer.token_bytes(token) if tokenizer else b"" for token in ids}
