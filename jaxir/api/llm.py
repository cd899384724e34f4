"""The object that `load` returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np
from jaxtyping import Float

from jaxir.api.batcher import Batcher
from jaxir.api.chat import ChatKeywords, Messages, chat_requests
from jaxir.api.pictures import with_images
from jaxir.api.prompts import Ids, Mixed, Prompt, Prompts, naming
from jaxir.api.scoring import Pairs
from jaxir.api.session import Session
from jaxir.api.weights import Weights
from jaxir.checks import as_flag, check_integer
from jaxir.convert.adapters.files import AdapterSource
from jaxir.engine.batch import MAX_SEQUENCES
from jaxir.engine.engine import Engine
from jaxir.engine.memory import Admission
from jaxir.engine.options import Keywords, Options, grammar_of
from jaxir.engine.request import GenerateRequest
from jaxir.engine.results import Chunk, Completion, Score
from jaxir.errors import JaxirError, NonFiniteError
from jaxir.host import check_not_forked
from jaxir.media.images import ImageSource
from jaxir.media.vision.pictures import EncodedImage
from jaxir.text import Tokenizer
from jaxir.trace.model import Model

if TYPE_CHECKING:
    from jaxir.media.vision.seeing import Vision

DESCRIBE_PROMPT = "Describe this image."


class LLM:
    """A loaded model with its cache. Make one with `jaxir.load`. Threads may share it, and then batch."""

    def __init__(
        self, weights: Weights, admission: Admission | None = None, vision: "Vision | None" = None
    ) -> None:
        self.admission = admission
        """Whether the context that was configured fits in memory, and which does."""
        self._weights = weights
        self._engine = weights.engine
        self._prompts = Prompts(weights, vision)

    def __repr__(self) -> str:
        return f"<LLM of {self.model.plan.document!r}, ctx {self.ctx}>"

    @property
    def model(self) -> Model:
        """The pytree that `jaxir.forward` and `jaxir.decode` take, with any `adapter=` of `load` in it."""
        return self._weights.model

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that a request can give as `adapter`."""
        return self._weights.adapters.names

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.lexicon.tokenizer

    @property
    def ctx(self) -> int:
        """The most tokens that a sequence can have, prompt included."""
        return self._engine.ctx

    @property
    def can_chat(self) -> bool:
        """Whether the model has a chat template."""
        return self.model.lexicon.template.available

    @property
    def can_see(self) -> bool:
        """Whether the model has an image encoder."""
        return self._prompts.vision is not None

    def generate(self, prompt: Mixed, **keywords: Unpack[Keywords]) -> Completion:
        """Continue a text, a list of ids, embeddings as [rows, width], or a list of all three."""
        return self._complete([self._request(prompt, self._options(keywords))])[0]

    def generate_batch(self, prompts: Iterable[Mixed], **keywords: Unpack[Keywords]) -> list[Completion]:
        """What `generate` gives for each prompt, computed together. All are checked before any is run.

        `schema` may be a list with a schema, or None, for each prompt. A list of strings is still choices.
        `adapter` may be a list with a name, or None, for each.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise JaxirError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        prompts, schemas, adapters = (
            list(prompts),
            keywords.pop("schema", None),
            keywords.pop("adapter", None),
        )
        if not isinstance(schemas, list | tuple) or all(isinstance(each, str) for each in schemas):
            schemas = [grammar_of(schemas)] * len(prompts)
        names = adapters if isinstance(adapters, list | tuple) else [adapters] * len(prompts)
        for kind, given in (("schemas", schemas), ("adapters", names)):
            if len(given) != len(prompts):
                raise JaxirError(f"there are {len(given)} {kind} for {len(prompts)} prompts")
        options, requests = self._options(keywords), []
        for index, (prompt, schema, name) in enumerate(zip(prompts, schemas, names, strict=True)):
            with naming(f"prompts[{index}]"):
                requests.append(
                    self._request(prompt, replace(options, schema=grammar_of(schema), adapter=name))
                )
        try:
            return self._complete(requests)
        except NonFiniteError as error:
            with naming(f"prompts[{[each.error for each in requests].index(error)}]"):
                raise

    def stream(self, prompt: Mixed, **keywords: Unpack[Keywords]) -> Iterator[Chunk]:
        """As `generate`, a token at a time. Dropping the iterator cancels the rest."""
        return self._engine.stream(self._request(prompt, self._options(keywords), streaming=True))

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **keywords: Unpack[ChatKeywords]
    ) -> Completion: ...

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **keywords: Unpack[ChatKeywords]
    ) -> Iterator[Chunk]: ...

    def chat(
        self, messages: Messages, *, stream: bool = False, **keywords: Unpack[ChatKeywords]
    ) -> Completion | Iterator[Chunk]:
        """The next reply in a conversation."""
        stream = as_flag("stream", stream)
        (request,) = chat_requests(self._prompts, messages, stream, **keywords)
        if stream:
            return self._engine.stream(request)
        return self._complete([request])[0]

    @overload
    def describe(
        self,
        image: "ImageSource | EncodedImage",
        prompt: str = ...,
        *,
        stream: Literal[False] = False,
        **keywords: Unpack[ChatKeywords],
    ) -> Completion: ...

    @overload
    def describe(
        self,
        image: "ImageSource | EncodedImage",
        prompt: str = ...,
        *,
        stream: Literal[True],
        **keywords: Unpack[ChatKeywords],
    ) -> Iterator[Chunk]: ...

    def describe(
        self,
        image: "ImageSource | EncodedImage",
        prompt: str = DESCRIBE_PROMPT,
        *,
        stream: Any = False,
        **keywords: Unpack[ChatKeywords],
    ) -> Completion | Iterator[Chunk]:
        """`chat` about one image: a path, a file's bytes, a Pillow image or an array of pixels."""
        self._prompts.seeing()
        return self.chat([with_images([image], prompt)], stream=stream, **keywords)

    def encode_image(self, image: ImageSource) -> EncodedImage:
        """The image encoder alone."""
        check_not_forked()
        return self._prompts.seeing().encode(image)

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]], *, adapter: str | None = None) -> list[Score]:
        """The probability of each continuation after its context. What contexts share is computed once."""
        if isinstance(pairs, str) or not isinstance(pairs, Iterable):
            raise JaxirError(f"pairs must be a list of (context, continuation), not {type(pairs).__name__}")
        encoded = Pairs(self._prompts, pairs, "pairs", adapter)
        try:
            self._engine.run(encoded.requests)
        except NonFiniteError as error:
            with naming(f"pairs[{encoded.cause_of(error)}]"):
                raise
        return encoded.scores()

    def batcher(self) -> Batcher:
        """For continuous batching, with requests that come, go and differ in every setting."""
        return Batcher(self._prompts)

    def warm(
        self, max_batch: int = MAX_SEQUENCES, *, schemas: bool = True, **keywords: Unpack[Keywords]
    ) -> None:
        """Compile now what would otherwise be compiled on first use, for batches up to `max_batch`.

        Of the keywords of `generate`, only `draft` and `draft_policy` choose other programs.
        """
        check_integer("max_batch", max_batch, 1, MAX_SEQUENCES)
        self._warm(self._engine, max_batch, as_flag("schemas", schemas), keywords)
        if vision := self._prompts.vision:
            vision.warm()

    def _warm(self, engine: Engine, max_batch: int, schemas: bool, keywords: Mapping[str, Any]) -> None:
        engine.warm(self._options(keywords), max_batch, schemas, inserts=self._prompts.vision is not None)

    def logits(self, ids: Ids, *, adapter: str | None = None) -> Float[np.ndarray, "length vocab"]:
        """The logits after each of the ids."""
        with self.session(adapter=adapter) as session:
            return session.forward(ids)

    def session(self, *, evict: bool = True, adapter: str | None = None) -> Session:
        """An empty sequence that keeps its state between calls.

        `evict=False` keeps the finished turns that a model with state tokens would drop.
        """
        check_not_forked()
        return Session(self._prompts, as_flag("evict", evict), adapter)

    def update(
        self,
        model: Model | None = None,
        *,
        adapter: AdapterSource | None = None,
        adapters: Mapping[str, AdapterSource] | None = None,
    ) -> None:
        """Take new weights, or add or replace adapters as `load` takes them. The rest stays as it is.

        Nothing compiles while shapes and storage types stay the same. The prefix cache is emptied, and
        sessions run their tokens again. No request may be unfinished.
        """
        self._weights.update(model, adapter, adapters)

    def _complete(self, requests: Sequence[GenerateRequest]) -> list[Completion]:
        self._engine.run(requests)
        return [each.completion for each in requests]

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        return Options.parse(keywords, self.model)

    def _request(self, prompt: Mixed, options: Options, streaming: bool = False) -> GenerateRequest:
        return self._prompts.requests(prompt, [options], streaming)[0]
