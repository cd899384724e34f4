"""Learns from one sequence's passes how much drafting it repays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxir.engine.speculation.costs import Costs
from jaxir.engine.speculation.policy import Policy
from jaxir.ops.drafting import Draft, Shape

_MEMORY = 0.95  # what a pass leaves of the weight of earlier ones
_TOLERATED_LOSS = 1.5  # tokens
_FIRST_REST, _LONGEST_REST = 32, 512  # passes
_WORTH_REACHING = 0.2  # `adaptive` goes as deep as it expects to get this often


class Round(NamedTuple):
    """One pass of one sequence: its tree, root first, and what it gave."""

    tokens: list[int]
    parents: list[int]
    chances: list[float]
    by_grammar: bool
    emitted: list[int]

    @staticmethod
    def of(drafts: Draft, index: int, emitted: list[int], by_grammar: bool = False) -> "Round":
        """From one of several drafts that are on the host."""
        (tokens, parents, count), chances = drafts
        nodes = index, slice(count[index])
        return Round(
            tokens[nodes].tolist(), parents[nodes].tolist(), chances[nodes].tolist(), by_grammar, emitted
        )

    @property
    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        return depths

    @property
    def path(self) -> list[int]:
        """The accepted nodes, root first."""
        path, nodes = [0], list(zip(self.parents, self.tokens, strict=True))
        for token in self.emitted[:-1]:
            path.append(nodes.index((path[-1], token)))
        return path

    def cost(self, costs: Costs, by_model: bool) -> float:
        branches = len(self.parents) - len(set(self.parents))
        levels = 1 if self.by_grammar else max(*self.depths, 1)
        return costs.rows[len(self.tokens) - 1] + branches * costs.branch + by_model * levels * costs.level


@dataclass
class _Ratio:
    """A running ratio of two sums, which starts from a prior and, without news, drifts back to it."""

    prior: float
    weight: float
    above: float = 0.0
    below: float = 0.0

    def add(self, above: float, below: float, memory: float = _MEMORY) -> None:
        self.above, self.below = self.above * memory + above, self.below * memory + below

    @property
    def value(self) -> float:
        return (self.above + self.prior * self.weight) / (self.below + self.weight)


class Pace:
    def __init__(self, policy: Policy, by_model: bool) -> None:
        self.policy = policy
        self.by_model = by_model
        self._trust, self._grammar_trust = _Ratio(1.0, 4.0), _Ratio(1.0, 4.0)
        self._acceptance = _Ratio(0.65, 4.0)
        self._speed = _Ratio(1.2, 8.0)
        self._gain = 0.0
        self._rest, self._next_rest = 0, _FIRST_REST

    @property
    def grammar_trust(self) -> float:
        return self._grammar_trust.value

    @property
    def resting(self) -> bool:
        return self._rest > 0

    @property
    def proven(self) -> bool:
        """Whether it may go on for a whole burst, without a look at what drafting gains."""
        return self.policy.kind != "auto" or not self.by_model or self.resting or self._gain > 0

    def shape(self, costs: Costs, nodes: int) -> Shape:
        """One row, on the host and without the batch axis."""
        policy, acceptance, speed = (
            self.policy,
            min(self._acceptance.value, 0.95),
            max(self._speed.value, 1.0),
        )
        depth = policy.depth
        if policy.kind == "adaptive":
            depth = min(depth, max(int(np.log(_WORTH_REACHING) / np.log(acceptance)), 1))
        row: dict[str, Any] = {
            "width": np.int32(policy.width),
            "depth": np.int32(depth),
            "nodes": np.int32(nodes),
            "by_entropy": np.bool_(policy.kind == "adaptive"),
            "priced": np.bool_(policy.kind == "auto"),
            "trust": np.float32(self._trust.value),
            "acceptance": np.float32(acceptance),
            "node_price": np.float32(np.diff(costs.rows, prepend=1.0) * speed),
            "branch_price": np.float32(costs.branch * speed),
            "level_price": np.float32(costs.level * speed),
        }
        return Shape(**row)

    def observe(self, rounds: Sequence[Round], costs: Costs) -> None:
        """Take in a burst. Rest if drafting has been a loss, for twice as long each time in a row."""
        trusts = {False: self._trust.value, True: self._grammar_trust.value}
        for seen in rounds:
            if self.resting and not seen.by_grammar:
                continue
            path, cost = seen.path, seen.cost(costs, self.by_model and not self.resting)
            tried = zip(seen.parents, seen.chances, strict=True)
            expected = sum(chance / (seen.chances[parent] or 1) for parent, chance in tried if parent in path)
            for by_grammar, ratio in ((False, self._trust), (True, self._grammar_trust)):
                applies = seen.by_grammar == by_grammar
                ratio.add(applies * (len(path) - 1), applies * expected / trusts[by_grammar])
            self._speed.add(len(path), cost)
            if not seen.by_grammar:
                self._acceptance.add(len(path) - 1, len(path) - 1 + (path[-1] in seen.parents))
                self._gain = self._gain * _MEMORY + len(path) - cost
        if self.resting:
            self._rest -= len(rounds)
        elif self._gain > _TOLERATED_LOSS:
            self._next_rest = _FIRST_REST
        elif self._gain < -_TOLERATED_LOSS and self.policy.kind == "auto":
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
            self._gain = -_TOLERATED_LOSS / 2
            self._trust.add(0, 0, memory=0.5)
