"""Turns what a caller gives, text, ids or embeddings, into requests for the engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxtyping import ArrayLike, Float, Int

from jaxir.api.weights import Weights
from jaxir.checks import float_rows, is_floats, token_ids
from jaxir.convert.tasks import DESCRIBE
from jaxir.engine.cache.sequence import Sequence as SessionSequence
from jaxir.engine.inserts import Embeddings, Insert
from jaxir.engine.options import Options
from jaxir.engine.output import Output
from jaxir.engine.request import GenerateRequest
from jaxir.engine.speculation.drafters import MTP
from jaxir.errors import JaxirError
from jaxir.ir import RuleError
from jaxir.text import TextStream
from jaxir.text.lengths import refuse_long
from jaxir.trace.model import Model

if TYPE_CHECKING:
    from jaxir.media.vision.seeing import Vision

Ids = Sequence[int] | Int[ArrayLike, " length"]
Prompt = str | Ids
Vectors = Float[ArrayLike, "rows width"]
Mixed = Prompt | Vectors | Sequence[Prompt | Vectors]


class Prompts:
    def __init__(self, weights: Weights, vision: "Vision | None" = None) -> None:
        self.weights = weights
        self.engine = weights.engine
        self.vision = vision

    @property
    def model(self) -> Model:
        return self.engine.model

    def seeing(self) -> "Vision":
        if not self.vision:
            raise JaxirError(
                "the model has no image encoder. Give a GGUF file's projector with --mmproj or mmproj=, "
                f"or use a model that {DESCRIBE.does}, such as {DESCRIBE.default}"
            )
        return self.vision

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
        ids = self.ids(self._tokens(prompt, add_bos), "the encoded prompt")
        return turns.insert(ids, after) if turns else ids

    def _tokens(self, text: str, add_bos: bool) -> list[int]:
        return self.model.lexicon.tokenizer.encode(text, add_bos=add_bos, special=True)

    def refuse_long(self, prompt: Any) -> None:
        """Before a prompt that has to fit the context whole is encoded, or its ids are checked."""
        if isinstance(prompt, str):
            refuse_long(self.model.lexicon.tokenizer, prompt, self.engine.ctx)
        elif isinstance(prompt, list) and len(prompt) > 2 * self.engine.ctx and isinstance(prompt[0], int):
            self.engine.check_fits(len(prompt), "the prompt")

    def requests(
        self, prompt: Mixed, draws: Sequence[Options], streaming: bool = False
    ) -> list[GenerateRequest]:
        """One for each of the options."""
        self.refuse_long(prompt)
        ids, inserts = self._splice(prompt)
        requests = [self.request(ids, options, streaming) for options in draws]
        for request in requests:
            request.inserts = inserts
        return requests

    def _splice(self, prompt: Any) -> tuple[list[int], list[Insert]]:
        parts = [prompt] if is_floats(prompt) and prompt.ndim > 1 else prompt
        if not isinstance(parts, list | tuple) or not any(is_floats(part) for part in parts):
            return self.encode(prompt), []
        ids, inserts = list[int](), []
        for part in parts:
            if is_floats(part):
                vectors = float_rows("embeddings", part, self.model.plan.embedding_width)
                inserts.append(Insert(len(ids), Embeddings.of(vectors)))
                ids += [0] * len(vectors)
            else:
                ids += self.encode(part, after=ids)
        return ids, inserts

    def request(
        self, prompt: list[int] | SessionSequence, options: Options, streaming: bool = False
    ) -> GenerateRequest:
        """To continue a prompt. Without a tokenizer, the result has no text."""
        lexicon, needs_text = self.model.lexicon, options.stops_at_text or options.schema
        if not (tokenizer := lexicon.tokenizer if needs_text else lexicon.usable_tokenizer):
            return self.request_with(prompt, options, Output(options, lexicon.end_ids, None), streaming)
        last_ids = (prompt.ids if isinstance(prompt, SessionSequence) else prompt)[-2:]
        text = TextStream(tokenizer, after=last_ids, verbatim=bool(options.schema))
        end_ids = (lexicon.template if options.schema else tokenizer).end_ids
        return self.request_with(prompt, options, Output(options, end_ids, text), streaming)

    def request_with(
        self, prompt: list[int] | SessionSequence, options: Options, output: Output, streaming: bool
    ) -> GenerateRequest:
        length = len(prompt.ids if isinstance(prompt, SessionSequence) else prompt)
        if not length:
            raise JaxirError("the prompt is empty")
        self.engine.check_fits(length, "the prompt", room=1)
        if options.schema and not self.model.lexicon.template.end_ids:
            raise JaxirError("a schema needs an end token to finish on, and the model has none")
        if options.draft == MTP and not self.model.plan.keeps_hidden:
            raise JaxirError('the MTP layer is not loaded: give draft="mtp" to load, or --draft mtp')
        request = GenerateRequest(prompt, options, output, self.engine.ctx, streaming, self.engine.entropy)
        if not isinstance(prompt, SessionSequence):
            request.sequence.adapter = self.weights.adapters.index(options.adapter)
        return request


@contextmanager
def naming(item: str) -> Iterator[None]:
    """Say in an error which item of a list was at fault."""
    try:
        yield
    except RuleError as error:
        raise RuleError(error.rule, f"{item}: {error.where}", error.message) from None
    except JaxirError as error:
        raise type(error)(f"{item}: {error}") from None
