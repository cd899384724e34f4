"""Shares rows among the processes of a `jax.distributed` job.

The processes that hold one copy of the model between them are a team, and all of a team run the same rows.
Results go through the coordinator's key-value store. Unlike a collective it needs no device, and a wait on
it can be given up. So the hosts need no common file system either.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from jaxir.api.mesh import make_mesh
from jaxir.errors import JaxirError
from jaxir.ops.mesh import spans_processes

Item = TypeVar("Item")
Result = TypeVar("Result")

GONE = "another process of the job has died; the same commands resume the job"
_ROUND = 32  # results from each team between two exchanges
_POLL_MILLISECONDS = 1_000
_FAILURES = "jaxir/failures"


class Hosts:
    """All processes must make the same calls in the same order. What they exchange is JSON."""

    def __init__(self, index: int = 0, count: int = 1, store: Any = None) -> None:
        self.index = index
        self.count = count
        self.leads = index == 0
        self._store = store
        self._exchanges = 0
        self._teams = list(range(count))
        """For each process, the first of its team."""

    def arrange(self, source: str | None) -> Mesh | None:
        """Forms the teams, and gives this one's mesh. Every process must call it."""
        jax.devices()  # which waits for every process to call it
        mesh = None if source is None else make_mesh(source, one_team=True)
        first = min(each.process_index for each in mesh.devices.flat) if mesh else self.index
        if any(self.gather(spans_processes(mesh))):
            self.agree({"mesh": mesh and dict(mesh.shape)})
        self._teams = self.gather(first)
        return mesh

    def gather(self, value: Any) -> list[Any]:
        """Every process's value."""
        if self.count == 1:
            return [value]
        self._exchanges += 1
        folder = f"jaxir/{self._exchanges}"
        if not self.leads:
            self._store.key_value_set(f"{folder}/{self.index}", json.dumps(value))
            return self._wait(f"{folder}/all")
        values = [value, *(self._wait(f"{folder}/{index}") for index in range(1, self.count))]
        self._store.key_value_delete(f"jaxir/{self._exchanges - 1}")  # which all have read, to get here
        self._store.key_value_set(f"{folder}/all", json.dumps(values))
        return values

    def agree(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.gather(facts)
        for index, theirs in enumerate(others, 1):
            if names := [name for name in first if theirs.get(name) != first[name]]:
                raise JaxirError(f"processes 0 and {index} differ in their {' and '.join(names)}")

    def share(
        self, items: Iterable[Item], run: Callable[[Iterable[Item]], Iterator[Result]]
    ) -> Iterator[Result]:
        """What `run(items)` gives, one result for each and in order. Items are dealt to the teams in turn."""
        firsts = sorted(set(self._teams))
        own = run(islice(items, firsts.index(self._teams[self.index]), None, len(firsts)))
        if len(firsts) == 1:
            yield from own
            return
        while True:
            results = list(islice(own, _ROUND))
            gathered = self.gather(results if self.index in firsts else None)
            if not any(rounds := [gathered[first] for first in firsts]):
                return
            yield from islice(chain.from_iterable(zip_longest(*rounds)), sum(map(len, rounds)))

    def report_failure(self, cause: str) -> None:
        with suppress(RuntimeError):
            self._store.key_value_set(f"{_FAILURES}/{self.index}", f"process {self.index} failed: {cause}")

    def failure(self) -> str | None:
        """What has stopped another process, if anything is known to have."""
        try:
            return next((message for _, message in self._store.key_value_dir_get(_FAILURES)), None)
        except RuntimeError:
            return GONE

    def _wait(self, key: str) -> Any:
        while True:
            try:
                return json.loads(self._store.blocking_key_value_get(key, _POLL_MILLISECONDS))
            except RuntimeError as error:
                if failure := self.failure() if "DEADLINE_EXCEEDED" in str(error) else GONE:
                    raise JaxirError(failure) from None


ALONE = Hosts()
