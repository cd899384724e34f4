"""The options that make a command one process of several."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated

from typer import Option

from jaxir.evaluate.hosts import ALONE, Hosts, joined

Cluster = AbstractContextManager[Hosts]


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
        return joined(coordinator, processes, process_id)
    return nullcontext(ALONE)
