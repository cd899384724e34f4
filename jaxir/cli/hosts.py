"""Makes a command one process of several, on `jax.distributed`."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Annotated

import jax
from typer import Option

from jaxir.cli.gpus import take_own_gpus
from jaxir.cli.options import Loader
from jaxir.cli.watchdog import watching
from jaxir.errors import JaxirError
from jaxir.evaluate.hosts import ALONE, Hosts

Cluster = Callable[[Loader], AbstractContextManager[tuple[Hosts, Loader]]]
"""Joins the other processes. The loader that it gives back has this process's mesh."""

_SILENT_SECONDS = 10  # after which a process counts as dead, and JAX ends the others
_ADDRESS = re.compile(r"(?P<host>.+):(?P<port>\d{1,5})")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")


def cluster(
    distributed: Annotated[
        bool, Option("--distributed", help="Share the work among the hosts of a TPU slice or a Slurm job.")
    ] = False,
    coordinator: Annotated[
        str | None, Option(help="HOST:PORT of process 0, to share the work by hand.")
    ] = None,
    processes: Annotated[int | None, Option(min=1, help="How many processes share the work.")] = None,
    process_id: Annotated[int | None, Option(min=0, help="Which of them this is, from 0.")] = None,
) -> Cluster:
    if distributed or (coordinator, processes, process_id) != (None, None, None):
        return partial(joined, coordinator, processes, process_id)
    return lambda load: nullcontext((ALONE, load))


@contextmanager
def joined(
    coordinator: str | None, count: int | None, index: int | None, load: Loader
) -> Iterator[tuple[Hosts, Loader]]:
    """JAX asks the cluster for whatever is not given. A failure in the block fails every process."""
    address = _ADDRESS.fullmatch(coordinator or "")
    if coordinator is not None and not (address and 0 < int(address["port"]) < 2**16):
        raise JaxirError(f"the coordinator must be HOST:PORT, not {coordinator!r}")
    if count is not None and index is not None and index >= count:
        raise JaxirError(f"the process id must be from 0 to {count - 1}, not {index}")
    loopback = address["host"].strip("[]") if address and _LOOPBACK.fullmatch(address["host"]) else None
    hosts, mesh = _initialize(coordinator, count, index, bool(loopback)), load.keywords["mesh"]
    with watching(hosts), _only_python_prints():
        take_own_gpus(hosts)
        _prepare_collectives(mesh is not None, loopback)
        yield hosts, partial(load, mesh=hosts.arrange(mesh))
        hosts.gather(None)


def _initialize(coordinator: str | None, count: int | None, index: int | None, loopback: bool) -> Hosts:
    from jax._src.distributed import global_state  # JAX has no public name for its store

    jax.config.update("jax_enable_preemption_service", False)  # which would swallow SIGTERM
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method=None if None in (coordinator, count, index) else "deactivate",
            heartbeat_timeout_seconds=_SILENT_SECONDS,
            coordinator_bind_address=coordinator if loopback else None,
        )
    except (ValueError, RuntimeError) as error:
        raise JaxirError(
            f"cannot join the other processes: {error} Give --coordinator, --processes and --process-id"
        ) from None
    return Hosts(global_state.process_id, global_state.num_processes, global_state.client)


def _prepare_collectives(needed: bool, loopback: str | None) -> None:
    """CPU devices open a port for them: only for a mesh, and on loopback if the coordinator is."""
    from jax._src import distributed, lib, xla_bridge

    # Else XLA shares out the tuning of a GPU program, and waits for processes that never compile it.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    if not needed:
        jax.config.update("jax_cpu_collectives_implementation", None)
    elif loopback and (client := distributed.global_state.client):
        make = partial(xla_bridge.make_cpu_client, lib._jax.make_gloo_tcp_collectives(client, loopback))
        xla_bridge.register_backend_factory("cpu", make, fail_quietly=False)


@contextmanager
def _only_python_prints() -> Iterator[None]:
    """Gloo and NCCL log to standard output, which is for results. Meanwhile that goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding) as results, redirect_stdout(results):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(results.fileno(), 1)
