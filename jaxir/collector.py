"""Spares Python's garbage collector from searching what will not become garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OWN_FROZEN = 1000  # Python 3.12 starts with a few hundred


@contextmanager
def long_lived() -> Iterator[None]:
    """Nothing is collected in the block, and what it made then joins the oldest generation unsearched."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() < _OWN_FROZEN:  # or this would thaw what the program froze
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
