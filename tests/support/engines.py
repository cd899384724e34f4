"""Looks inside an engine."""

import jaxir
from jaxir.engine import memory


def slots(llm):
    return llm._engine._runner.stores[0].slots


def speculator(llm):
    return llm._engine._scheduler.speculator


def load_with(monkeypatch, path, capacity, **keywords):
    """With other fields of `Capacity` than a CPU's."""
    with monkeypatch.context() as patch:
        patch.setattr(memory, "CPU_CAPACITY", memory.CPU_CAPACITY._replace(**capacity))
        return jaxir.load(path, **keywords)
