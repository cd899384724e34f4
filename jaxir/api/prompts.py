"""Turns what a caller gives, text or ids, into requests for the scheduler."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jaxtyping import ArrayLike, Int

from jaxir.engine.checks import token_ids
from jaxir.engine.context import Context
from jaxir.engine.options import Options
from jaxir.engine.request import Reply, Request
from jaxir.engine.runner import Runner
from jaxir.errors import JaxirError
from jaxir.text import TextStream

Ids = Sequence[int] | Int[ArrayLike, " length"]
Prompt = str | Ids


class Prompts:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.model = runner.model

    def ids(self, ids: Any, what: str) -> list[int]:
        return token_ids(what, ids, self.model.plan.vocab + self.model.plan.state_tokens)

    def encode(self, prompt: Prompt, after: Sequence[int] = ()) -> list[int]:
        """Text is the caller's own, so its control markers count. A sequence starts with one BOS."""
        lexicon = self.model.lexicon
        turns = lexicon.state_tokens if self.model.plan.state_tokens and lexicon.usable_tokenizer else None
        if not isinstance(prompt, str):
            ids = self.ids(prompt, "the prompt")
            if turns:
                turns.check(ids, after)
            return ids
        add_bos = not after and (lexicon.tokenizer.adds_bos or not prompt)
        ids = self.ids(lexicon.tokenizer.encode(prompt, add_bos=add_bos, special=True), "the encoded prompt")
        return turns.insert(ids, after) if turns else ids

    def request(self, prompt: list[int] | Context, options: Options, streaming: bool = False) -> Request:
        """To continue a prompt. Without a tokenizer, the result has no text."""
        lexicon, stops = self.model.lexicon, options.stop_strings
        if not (tokenizer := lexicon.tokenizer if stops or options.schema else lexicon.usable_tokenizer):
            return self.request_with(prompt, options, streaming, (), None)
        last_ids = (prompt.ids if isinstance(prompt, Context) else prompt)[-2:]
        text = TextStream(tokenizer, stops, after=last_ids, verbatim=bool(options.schema))
        end_ids = (lexicon.template if options.schema else tokenizer).end_ids
        return self.request_with(prompt, options, streaming, end_ids, text)

    def request_with(
        self,
        prompt: list[int] | Context,
        options: Options,
        streaming: bool,
        end_ids: Collection[int],
        text: TextStream | None,
        reply: Reply | None = None,
    ) -> Request:
        length = prompt.length if isinstance(prompt, Context) else len(prompt)
        if not length:
            raise JaxirError("the prompt is empty")
        self.runner.check_fits(length, "the prompt", room=1)
        if options.schema and not end_ids:
            raise JaxirError("a schema needs an end token to finish on, and the model has none")
        return Request(prompt, length, options, self.runner.ctx, end_ids, streaming, text, reply)


@contextmanager
def naming(item: str) -> Iterator[None]:
    """Say in an error which item of a list was at fault."""
    try:
        yield
    except JaxirError as error:
        raise type(error)(f"{item}: {error}") from None
