"""A run's progress, kept in one file beside its output until it has finished."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxir.errors import JaxirError
from jaxir.files import replacing
from jaxir.trace.adapter import Adapter

FORMAT, VERSION = "jaxir finetune", "1"


class Progress(NamedTuple):
    step: int
    """How many are done."""
    adapter: Adapter
    optimiser: Any


@dataclass(frozen=True)
class CheckpointFile:
    path: Path

    def exists(self) -> bool:
        """Refuses a file of another kind in its place."""
        if not self.path.exists():
            return False
        try:
            with safetensors.safe_open(self.path, "np") as file:
                if (file.metadata() or {}).get("format") == FORMAT:
                    return True
        except (safetensors.SafetensorError, OSError):
            pass
        raise JaxirError(f"{self.path} is not a run's checkpoint; move it, or give the output another name")

    def save(self, run: Mapping[str, Any], progress: Progress) -> None:
        """`run` is all that the result depends on."""
        leaves = {str(n): np.asarray(each) for n, each in enumerate(jax.tree.leaves(progress[1:]))}
        metadata = {"format": FORMAT, "version": VERSION, "run": json.dumps(run), "step": str(progress.step)}
        with replacing(self.path) as temporary:
            temporary.write_bytes(safetensors.numpy.save(leaves, metadata))

    def resume(self, run: Mapping[str, Any], start: Progress) -> Progress:
        """The progress that was saved for the same run."""
        expected, structure = jax.tree.flatten(start[1:])
        try:
            with safetensors.safe_open(self.path, "np") as file:
                metadata = file.metadata()
                if metadata["version"] != VERSION:
                    raise JaxirError(
                        f"{self.path} has the format version {metadata['version']}, which needs a later jaxir"
                    )
                self._check_same(json.loads(metadata["run"]), json.loads(json.dumps(run)))
                leaves = [file.get_tensor(str(n)).reshape(each.shape) for n, each in enumerate(expected)]
            return Progress(int(metadata["step"]), *jax.tree.unflatten(structure, leaves))
        except (safetensors.SafetensorError, OSError, LookupError, ValueError):
            raise JaxirError(f"{self.path} is damaged; --overwrite starts again") from None

    def _check_same(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        settings, digests = now["settings"], now["digests"]
        changes = [
            f"--{name.replace('_', '-')} was {json.dumps(value)} and is now {json.dumps(settings.get(name))}"
            for name, value in before["settings"].items()
            if value != settings.get(name)
        ] or [
            f"the {name} has changed" for name, each in before["digests"].items() if each != digests.get(name)
        ]
        if changes:
            raise JaxirError(f"{self.path} is of another run: {'; '.join(changes)}. --overwrite starts again")
