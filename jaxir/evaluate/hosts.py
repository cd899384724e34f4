"""Shares rows among the processes of a `jax.distributed` job. Each runs its own on its local devices.

Results go through the coordinator's key-value store. Unlike a collective it needs no device, and a wait on
it can be given up. So the hosts need no common file system either.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import jax

from jaxir.errors import JaxirError

Item = TypeVar("Item")
Result = TypeVar("Result")

_ROUND = 32  # results from each process between two exchanges
_SILENT_SECONDS = 10  # after which a process counts as dead, and JAX ends the others
_POLL_MILLISECONDS = 1_000
_FAILURES = "jaxir/failures"
_ADDRESS = re.compile(r"(?P<host>.+):(?P<port>\d{1,5})")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")


class Hosts:
    """All processes must make the same calls in the same order. What they exchange is JSON."""

    def __init__(self, index: int = 0, count: int = 1, store: Any = None) -> None:
        self.index = index
        self.count = count
        self.leads = index == 0
        self._store = store
        self._exchanges = 0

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
        """What `run(items)` gives, one result for each and in order. Items are dealt out in turn."""
        own = run(islice(items, self.index, None, self.count))
        if self.count == 1:
            yield from own
            return
        while any(rounds := self.gather(list(islice(own, _ROUND)))):
            yield from islice(chain.from_iterable(zip_longest(*rounds)), sum(map(len, rounds)))

    def _wait(self, key: str) -> Any:
        while True:
            try:
                try:
                    return json.loads(self._store.blocking_key_value_get(key, _POLL_MILLISECONDS))
                except RuntimeError as error:
                    if "DEADLINE_EXCEEDED" not in str(error):
                        raise
                for _, message in self._store.key_value_dir_get(_FAILURES):
                    raise JaxirError(message)
            except RuntimeError:
                raise JaxirError("the other processes are gone; the same command resumes the job") from None


ALONE = Hosts()


@contextmanager
def joined(coordinator: str | None, count: int | None, index: int | None) -> Iterator[Hosts]:
    """JAX asks the cluster for whatever is not given. A failure in the block fails every process."""
    from jax._src.distributed import global_state  # JAX has no public name for its store

    address = _ADDRESS.fullmatch(coordinator or "")
    if coordinator is not None and not (address and 0 < int(address["port"]) < 2**16):
        raise JaxirError(f"the coordinator must be HOST:PORT, not {coordinator!r}")
    if count is not None and index is not None and index >= count:
        raise JaxirError(f"the process id must be from 0 to {count - 1}, not {index}")
    jax.config.update("jax_enable_preemption_service", False)  # which would swallow SIGTERM
    jax.config.update("jax_cpu_collectives_implementation", None)  # no array leaves its process
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method=None if None in (coordinator, count, index) else "deactivate",
            heartbeat_timeout_seconds=_SILENT_SECONDS,
            coordinator_bind_address=coordinator
            if address and _LOOPBACK.fullmatch(address["host"])
            else None,
        )
    except (ValueError, RuntimeError) as error:
        raise JaxirError(
            f"cannot join the other processes: {error} Give --coordinator, --processes and --process-id"
        ) from None
    hosts = Hosts(global_state.process_id, global_state.num_processes, global_state.client)
    try:
        yield hosts
        hosts.gather(None)
    except BaseException as error:
        with suppress(RuntimeError):
            message = f"process {hosts.index} failed: {str(error) or type(error).__name__}"
            hosts._store.key_value_set(f"{_FAILURES}/{hosts.index}", message)
        raise
