"""The harness's requests as ids, by the rules of its `hf` back end, so that the results can be compared."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby, islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxir.api.chat import template_variables
from jaxir.api.llm import LLM
from jaxir.checks import as_flag, check_integer
from jaxir.convert.sources import ModelSource
from jaxir.engine.seeds import derived_seed
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.harness.loading import open_llm
from jaxir.evaluate.harness.requests import Answers, Generation, Scoring
from jaxir.evaluate.hosts import ALONE, Hosts
from jaxir.evaluate.identity import model_digest
from jaxir.text.reasoning import NAMED_IN_TEMPLATES

_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1}


@register_model("jaxir")
class JaxirLM(TemplateLM):
    """`pretrained` is an `LLM`, or what `jaxir.load` takes, with its keywords.

    `seed` is for tasks that sample. `answers` is a file that keeps each result as it comes, so that a run
    that is killed can go on from there. The other keywords mean what they do to the `hf` back end.
    """

    def __init__(
        self,
        pretrained: LLM | ModelSource,
        *,
        seed: int = 0,
        answers: Any = None,
        hosts: Hosts = ALONE,
        max_length: int | None = None,
        dtype: Any = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        switch = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._variables = template_variables(chat_template_args) | template_variables(switch)
        if enable_thinking and think_end_token is None:
            raise JaxirError("enable_thinking needs think_end_token, or the thinking would be graded")
        if max_length is not None:
            check_integer("max_length", max_length, 1)
        self.llm = open_llm(pretrained, max_length, dtype, keywords)
        self.max_length = max_length or self.llm.ctx
        if self.max_length > self.llm.ctx:
            raise JaxirError(f"max_length is {max_length:,}, but the context holds {self.llm.ctx:,} tokens")
        self._seed = seed
        self._answers = Answers(self.llm, hosts, answers)
        self._tokenizer = self.llm.tokenizer
        self._encode = lru_cache(8)(self._tokenizer.encode)  # each choice asks for its context again
        self._adds_bos = (
            self._tokenizer.adds_bos if add_bos_token is None else as_flag("add_bos_token", add_bos_token)
        )
        self._prefix = None if prefix_token_id is None else self._token("prefix_token_id", prefix_token_id)
        self._think_end = None if think_end_token is None else self._read_think_end(think_end_token)

    @property
    def eot_token_id(self) -> int:
        if (token := self._tokenizer._vocabulary.token_id("eos")) is None:
            raise JaxirError("the model has neither BOS nor an end token, for a text to start from")
        return token

    @property
    def prefix_token_id(self) -> int:
        token = self._tokenizer.bos_id if self._prefix is None else self._prefix
        return self.eot_token_id if token is None else token

    @cached_property
    def tokenizer_name(self) -> str:
        return f"jaxir-{model_digest(self.llm)[:16]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._encode(string, self._adds_bos and add_special_tokens is not False, True)[:]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is left open."""
        encode = partial(self.llm.model.lexicon.template.encode, **self._variables)
        try:
            ids = encode(chat_history, add_generation_prompt=add_generation_prompt)
        except JaxirError as error:
            if len(rest := [each for each in chat_history if each["role"] != "system"]) == len(chat_history):
                raise
            ids = encode(rest, add_generation_prompt=add_generation_prompt)
            warnings.warn(f"the system message is left out: {error}", JaxirWarning, stacklevel=1)
        text = self._tokenizer.decode(token for token in ids if token < len(self._tokenizer))
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        if (at := text.rfind(last.strip())) < 0:
            raise JaxirError(
                "the chat template rewrites the last message, which therefore cannot be continued"
            )
        kept = last.lstrip() if text.startswith(last.lstrip(), at) else last.strip()
        return text[: at + len(kept)]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        if self._variables.get("enable_thinking"):
            raise JaxirError("enable_thinking is only for tasks that generate, and this one scores")
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, ...]], **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = (self._fitted(*request) for request in requests)
        work = [
            Scoring(key, [pair[1] for pair in group]) for key, group in groupby(pairs, lambda pair: pair[0])
        ]
        return [
            (logprob, greedy) for scores in self._answers.of(work, "Scoring") for logprob, greedy in scores
        ]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        documents = [
            list(get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1))
            for (text,) in (request.args for request in requests)
        ]
        windows = [(None, *make_disjoint_window(each)) for document in documents for each in document]
        scores = iter(self._loglikelihood_tokens(windows))
        return [sum(logprob for logprob, _ in islice(scores, len(document))) for document in documents]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        repeats: Counter[tuple[Any, ...]] = Counter()
        work = []
        for request in requests:
            repeats[name := (request.task_name, request.doc_id, request.idx)] += 1
            context, settings = request.args
            work.append(self._generation(context, settings, derived_seed(self._seed, name, repeats[name])))
        stops = [each.keywords["stop"] for each in work]
        if self._thinks():  # and a blank line in a thought must not end the reply
            work = [each._replace(keywords=each.keywords | {"stop": []}) for each in work]
        return list(map(self._answer, self._answers.of(work, "Generating"), stops))

    def _thinks(self) -> bool:
        if (end := self._think_end) is None:
            return False
        closer = end if isinstance(end, str) else self._tokenizer.decode([end])
        template = self.llm.model.lexicon.template
        return closer in NAMED_IN_TEMPLATES or (template.available and bool(template.reasoning().closer))

    def _token(self, name: str, token: Any) -> int:
        check_integer(name, token, 0, len(self._tokenizer) - 1)
        return int(token)

    def _read_think_end(self, end: Any) -> str | int:
        """A control token is no part of a reply's text, so it is looked for among the ids."""
        if isinstance(end, str) and not end.isdecimal():
            return self._tokenizer._vocabulary.controls.ids.get(end, end)
        return self._token("think_end_token", int(end) if isinstance(end, str) else end)

    def _answer(self, tokens: list[int], stops: list[str]) -> str:
        """What follows the thinking, up to the first stop."""
        if not isinstance(end := self._think_end, int):
            return postprocess_generated_text(self._tokenizer.decode(tokens, special=False), stops, end)
        start = max((n + 1 for n, token in enumerate(tokens) if token == end), default=0)
        text = self._tokenizer.decode(tokens[start:], special=False)
        return postprocess_generated_text(text.lstrip(), stops, None)

    def _fitted(self, texts: Any, context: list[int], continuation: list[int]) -> tuple[list[int], list[int]]:
        if texts and not continuation and texts[1]:  # "tab" and "le" are one token, and `hf` gives up
            whole = self.tok_encode("".join(texts))
            shared = next(
                (n for n, (a, b) in enumerate(zip(context, whole, strict=False)) if a != b), len(whole) - 1
            )
            context, continuation = whole[:shared], whole[shared:]
        context = context or [self.prefix_token_id]
        if not 0 < len(continuation) <= self.max_length:
            raise JaxirError(
                f"a continuation must have 1 to {self.max_length:,} tokens, not {len(continuation):,}"
            )
        return self._last(context, self.max_length + 1 - len(continuation)), continuation

    def _generation(self, context: str, given: dict[str, Any], seed: int) -> Generation:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        keywords = {
            "max_tokens": settings.pop("max_gen_toks"),
            "stop": list(filter(None, settings.pop("until"))),
        }
        if (room := self.max_length - keywords["max_tokens"]) < 1:
            raise JaxirError(
                f"the task generates up to {keywords['max_tokens']:,} tokens, but the context holds "
                f"{self.max_length:,}; give a larger --ctx, or --gen-kwargs max_gen_toks=N"
            )
        if settings.pop("do_sample"):
            keywords |= {"seed": seed, "temperature": 1.0}
        if "repetition_penalty" in settings:
            keywords |= {
                "repeat_penalty": settings.pop("repetition_penalty"),
                "repeat_window": self.max_length,
            }
        keywords |= {name: value for name, value in settings.items() if (name, value) not in _NEUTRAL.items()}
        return Generation(self._last(self.tok_encode(context) or [self.prefix_token_id], room), keywords)

    def _last(self, ids: list[int], count: int) -> list[int]:
        if len(ids) > count:
            message = f"some requests are cut from the left, to fit the context of {self.max_length:,} tokens"
            warnings.warn(message, JaxirWarning, stacklevel=1)
        return ids[-count:]
