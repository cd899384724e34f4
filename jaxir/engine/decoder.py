"""Runs one burst of decoding for a batch of requests, and hands each its tokens."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxir.engine.context import Context
from jaxir.engine.decode import MAX_BURST, Limits, Steering
from jaxir.engine.request import Request
from jaxir.engine.results import TokenLogprob
from jaxir.engine.runner import BATCH_BUCKETS, Runner, bucket
from jaxir.engine.work import Work
from jaxir.ops.grammar import STATE_SIZE
from jaxir.ops.sampling import Logprobs

_DEVICE_END_IDS = 16  # a burst ends early on these; the host catches any further ones


class Decoder:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._steering: tuple[list[Request], Steering] | None = None

    def forget(self, work: Work) -> None:
        if self._steering and work in self._steering[0]:
            self._steering = None

    def reach(self, request: Request, context: Context) -> int:
        """A burst ends at a LongRoPE switch, past which the sequence has to be run again."""
        switches = [at - context.length + 1 for at in context.plan.rope_switches if at >= context.length]
        return min([request.steps, *switches])

    def decode(self, running: dict[Request, Context]) -> None:
        requests = list(running)
        lanes = bucket(len(requests), BATCH_BUCKETS)
        steps = {context: self.reach(request, context) for request, context in running.items()}
        if any(request.streaming for request in requests):
            steps = dict.fromkeys(steps, 1)
        scored = any(request.options.logprobs is not None for request in requests)
        limits = Limits._make(
            [
                _padded([[count] for count in steps.values()], (lanes, 1), 0)[:, 0],
                _padded([list(request.end_ids) for request in requests], (lanes, _DEVICE_END_IDS), -1),
                _padded([request.forced for request in requests], (lanes, MAX_BURST), -1),
                np.bool_(scored),
            ]
        )
        states = _padded([request.grammar_state for request in requests], (lanes, STATE_SIZE), 0)
        generated, drawn = self.runner.decode(steps, states, self._steering_for(requests, lanes), limits)

        scores = jax.device_get(drawn.scores) if scored else drawn.scores
        for lane, ((request, context), tokens) in enumerate(zip(running.items(), generated, strict=True)):
            if request.options.schema:
                request.grammar_state = np.asarray(drawn.grammar)[lane]
            token_scores = _token_scores(scores, lane, tokens, request.options.logprobs)
            accepted = request.accept(
                tokens, token_scores, "error" if context.held == context.length else None
            )
            context.truncate(context.length - len(tokens) + accepted)

    def _steering_for(self, requests: list[Request], lanes: int) -> Steering:
        """Kept on the device for as long as the same requests run."""
        if not self._steering or self._steering[0] != requests:
            model, spare = self.runner.model, lanes - len(requests)
            rows = [each.options.sampler(model, each.prompt_length) for each in requests]
            sampler = jax.device_put(jax.tree.map(lambda *row: np.stack(row), *rows, *rows[:1] * spare))
            grammars = [each.options.schema for each in requests] + [None] * spare
            tables = model.lexicon.vocabulary.stack(grammars) if any(grammars) else None
            self._steering = requests, Steering(sampler, tables)
        return self._steering[1]


def _padded(rows: Sequence[Any], shape: tuple[int, int], filler: int) -> Int[np.ndarray, "lanes size"]:
    array = np.full(shape, filler, np.int32)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row[: len(target)]
    return array


def _token_scores(
    scores: Logprobs, lane: int, tokens: list[int], alternatives: int | None
) -> list[TokenLogprob]:
    if alternatives is None:
        return []
    chosen, ids, top = (array[:, lane].tolist() for array in scores)
    return [
        TokenLogprob(token, chosen[step], dict(zip(ids[step][:alternatives], top[step], strict=False)))
        for step, token in enumerate(tokens)
    ]
