"""Where a model's per-turn state tokens go (section 8.2 of the IR specification)."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from jaxir.errors import JaxirError
from jaxir.text.tokenizer import Tokenizer
from jaxir.text.vocabulary import EXCHANGE_MARKERS

COUNT_KEY = "paperkiln.state_tokens.k"
MAX_COUNT = 65_536


class _Exchange(Enum):
    NONE = auto()
    ASKED = auto()
    REPLYING = auto()
    JUST_CLOSED = auto()


class StateTokens:
    """A block of state ids follows the `<|endoftext|>` that closes each exchange.

    Most models have none: their block is empty, and both methods let all ids through as they are.
    """

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        count = _count(metadata, COUNT_KEY, default=0)
        if count > MAX_COUNT:
            raise JaxirError(f"{COUNT_KEY} is {count:,}, which is past the limit of {MAX_COUNT:,}")
        first = _count(metadata, "paperkiln.vocab_size", default=len(tokenizer))
        self.block = list(range(first, first + count))
        markers = tokenizer._vocabulary.controls.ids
        if count and not markers.keys() >= set(EXCHANGE_MARKERS):
            raise JaxirError(f"state tokens need the control tokens {', '.join(EXCHANGE_MARKERS)}")
        self._end, self._user, self._assistant = (markers.get(marker, -1) for marker in EXCHANGE_MARKERS)

    def insert(self, ids: Sequence[int], after: Sequence[int] = ()) -> list[int]:
        """The ids of encoded text, with their blocks.

        `after` is what a session holds. If that ends on a reply that still lacks its block, or on one
        that was cut short when `ids` open a new exchange, the result starts with what is missing.
        """
        if not self.block:
            return list(ids)
        *_, exchange = self._follow(after)
        if exchange is _Exchange.REPLYING and len(ids) and ids[0] == self._user:
            ids = [self._end, *ids]
        result = list(self.block) if exchange is _Exchange.JUST_CLOSED else []
        for token in ids:
            result.append(token)
            exchange = self._step(exchange, token)
            if exchange is _Exchange.JUST_CLOSED:
                result += self.block
        return result

    def check(self, ids: Sequence[int], after: Sequence[int] = ()) -> None:
        """Refuse a caller's own ids unless each state id is in a whole block that follows an exchange."""
        if not self.block:
            return
        *_, exchange = self._follow(after)
        block_end = 0
        for at, (token, before) in enumerate(zip(ids, self._follow(ids, exchange), strict=False)):
            if token >= self.block[0] and at >= block_end:
                block_end = at + len(self.block)
                if before is not _Exchange.JUST_CLOSED or list(ids[at:block_end]) != self.block:
                    raise JaxirError(
                        f"the id {token} at position {at} is outside the vocabulary: the state ids "
                        f"{self.block[0]} to {self.block[-1]} go only as a whole block, in order, "
                        "after the <|endoftext|> that closes an exchange"
                    )

    def _follow(self, ids: Sequence[int], exchange: _Exchange = _Exchange.NONE) -> Iterator[_Exchange]:
        """How the exchange stands before each id, and after the last."""
        yield exchange
        for token in ids:
            yield (exchange := self._step(exchange, token))

    def _step(self, exchange: _Exchange, token: int) -> _Exchange:
        if token == self._user:
            return _Exchange.ASKED
        if token == self._assistant and exchange is _Exchange.ASKED:
            return _Exchange.REPLYING
        if token == self._end:
            return _Exchange.JUST_CLOSED if exchange is _Exchange.REPLYING else _Exchange.NONE
        return _Exchange.NONE if exchange is _Exchange.JUST_CLOSED else exchange


def _count(metadata: Mapping[str, Any], key: str, default: int) -> int:
    value = metadata.get(key, default)
    if not isinstance(value, int | np.integer) or value < 0:
        raise JaxirError(f"{key} must be an unsigned integer")
    return int(value)
