"""Runs one burst of decoding for a batch of requests, and hands each its tokens."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxir.engine.burst import MAX_PASSES, Limits, most_tokens
from jaxir.engine.context import Context
from jaxir.engine.request import GenerateRequest, Request
from jaxir.engine.results import TokenLogprob
from jaxir.engine.runner import BATCH_BUCKETS, Runner, Side, bucket, run_burst
from jaxir.engine.speculation.pace import Round
from jaxir.engine.speculation.speculator import Setup, Speculator
from jaxir.engine.steering import NO_TOKEN, NON_FINITE_LOGITS, Steering
from jaxir.ops.grammar import STATE_SIZE
from jaxir.ops.sampling import Logprobs

_DEVICE_END_IDS = 16  # a burst ends early on these; the host catches any further ones
# Between the updates of a stream, where passes are shorter. Each trip to the host costs, and more for many.
_STREAM_SECONDS, _MOST_STREAM_SECONDS = 0.08, 0.16


class Decoder:
    def __init__(self, runner: Runner, speculator: Speculator) -> None:
        self.runner = runner
        self.speculator = speculator
        self._steering: tuple[list[GenerateRequest], Steering, list[bool]] | None = None
        self._pass_seconds = _STREAM_SECONDS
        self.grammar_rows: int | None = None

    def forget(self, work: Request) -> None:
        self.speculator.forget(work)
        if self._steering and work in self._steering[0]:
            self._steering = None

    def reach(self, request: GenerateRequest, context: Context) -> int:
        """The most tokens that a burst may give it."""
        return min(request.room(context), most_tokens(self.speculator.size([request])))

    def decode(self, running: dict[GenerateRequest, Context]) -> None:
        """Each sequence holds all but its newest id."""
        requests, lanes = list(running), bucket(len(running), BATCH_BUCKETS)
        reach = [self.reach(*each) for each in running.items()]
        stops = {
            context: context.held + count for context, count in zip(running.values(), reach, strict=True)
        }
        side = Side(self.runner, [*stops, *[self.runner.idle] * (lanes - len(stops))], stops)
        states = _padded([request.grammar_state for request in requests], (lanes, STATE_SIZE), 0)
        steering, limits = self._steering_for(requests, lanes), self._limits(requests, reach, lanes)

        def run(setup: Setup | None, limits: Limits = limits) -> Any:
            sides = [side, setup.side] if setup and setup.side else [side]
            return sides, run_burst(sides, states, steering, limits, setup.drafting if setup else None)

        def trial(setup: Setup, passes: int) -> None:
            run(setup, limits._replace(tokens=limits.tokens * passes, passes=limits.passes.clip(0, passes)))

        setup = self.speculator.set_up(running, reach, lanes, trial)
        start = time.perf_counter()
        sides, (drawn, grammar_states, results) = run(setup)
        seconds, scored = time.perf_counter() - start, bool(limits.wants_logprobs)

        scores, passes = jax.device_get((drawn.scores if scored else None, drawn.passes))
        columns, most_passes = np.asarray(drawn.tokens).tolist(), 1
        for lane, (request, context) in enumerate(running.items()):
            tokens = [token for token in columns[lane] if token != NO_TOKEN]
            context.append([token for token in tokens if token >= 0])
            for each, (held, privates) in zip(sides, results, strict=True):
                if each.contexts[lane] in each.stops:
                    own = each.contexts[lane]
                    own.append(context.ids[own.length :].tolist())
                    own.advance(held[lane], privates[lane])
            if request.options.schema:
                request.grammar_state = np.asarray(grammar_states)[lane]
            if setup:
                rounds = self.speculator.rounds(request, passes, lane, tokens, setup.costs)
            else:
                rounds = [Round([0], [-1], [1.0], False, [token]) for token in tokens]
            if (alternatives := request.options.logprobs) is None:
                request.accept(rounds, [])
            else:
                request.accept(
                    rounds, TokenLogprob.many(tokens, Logprobs(*(a[lane] for a in scores)), alternatives)
                )
            if NON_FINITE_LOGITS in tokens and not request.finished:  # else a stop came before them
                request.fail(self.runner.non_finite(request.length - 1))
            context.truncate(request.length)
            most_passes = max(most_passes, len(rounds))
        self._pass_seconds = seconds / most_passes

    def _limits(self, requests: list[GenerateRequest], reach: list[int], lanes: int) -> Limits:
        shared = [MAX_PASSES, *filter(None, map(self.speculator.most_passes, requests))]
        if streams := [request for request in requests if request.streaming]:
            waiting = any(request.length == request.prompt_length for request in streams)
            seconds = min(_STREAM_SECONDS * len(streams) ** 0.5, _MOST_STREAM_SECONDS)
            shared.append(1 if waiting else max(round(seconds / self._pass_seconds), 1))
        return Limits._make(
            [
                _padded([[count] for count in reach], (lanes, 1), 0)[:, 0],
                _padded([[min(request.may_pass, *shared)] for request in requests], (lanes, 1), 0)[:, 0],
                _padded([list(request.output.end_ids) for request in requests], (lanes, _DEVICE_END_IDS), -1),
                _padded(
                    [request.output.forced[:MAX_PASSES] for request in requests], (lanes, MAX_PASSES + 1), -1
                ),
                np.bool_(any(request.options.logprobs is not None for request in requests)),
            ]
        )

    def _steering_for(self, requests: list[GenerateRequest], lanes: int) -> Steering:
        """Kept on the device for as long as the same requests run."""
        short = [each.too_short for each in requests]
        if not self._steering or self._steering[::2] != (requests, short):
            model, spare = self.runner.model, lanes - len(requests)
            rows = [
                each.options.sampler(model, each.prompt_length, each.output.end_ids if each.too_short else ())
                for each in requests
            ]
            sampler = jax.device_put(jax.tree.map(lambda *row: np.stack(row), *rows, *rows[:1] * spare))
            grammars = [each.options.schema for each in requests] + [None] * spare
            tables = model.lexicon.vocabulary.stack(grammars, self.grammar_rows) if any(grammars) else None
            self._steering = requests, Steering(sampler, tables), short
        return self._steering[1]


def _padded(rows: Sequence[Any], shape: tuple[int, int], filler: int) -> Int[np.ndarray, "lanes size"]:
    array = np.full(shape, filler, np.int32)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row[: len(target)]
    return array
