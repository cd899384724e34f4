"""A folder beside the output in which a calibration keeps what it has done, so that it can resume."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxir.errors import JaxirError
from jaxir.files import Journal, replacing, whole_lines
from jaxir.progress import track

Arrays = Mapping[str, Any]

_KEY = "calibration.key"


class Workspace:
    """Holds one file of arrays for each pass and section."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, name: str, section: int) -> bool:
        return self._path(name, section).exists()

    def read(self, name: str, section: int, keys: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """By default, all of its arrays."""
        try:
            with safetensors.safe_open(self._path(name, section), "numpy") as file:
                return {each: file.get_tensor(each) for each in keys or file.keys()}
        except (OSError, safetensors.SafetensorError) as error:
            raise JaxirError(f"{self._folder} is damaged ({error}); remove it to start again") from None

    def array(self, name: str, section: int, key: str) -> np.ndarray:
        return self.read(name, section, [key])[key]

    def drop(self, name: str, section: int) -> None:
        self._path(name, section).unlink(missing_ok=True)

    def sweep(
        self,
        name: str,
        order: Sequence[int],
        step: Callable[[int, Arrays], tuple[Arrays, Arrays]],
        title: str,
    ) -> None:
        """Runs `step` on the sections that are left. It gives what the next one takes, and a result."""
        carried, done = f"{name}-carried", sum(self.has(name, section) for section in order)
        carry: Arrays = self.read(carried, order[done - 1]) if 0 < done < len(order) else {}
        for at in track(range(done, len(order)), title, len(order) - done):
            carry, result = step(order[at], carry)
            self._write(carried, order[at], carry)
            self._write(name, order[at], result)
            if at:
                self.drop(carried, order[at - 1])

    def _write(self, name: str, section: int, arrays: Arrays) -> None:
        with replacing(self._path(name, section)) as temporary:
            temporary.write_bytes(
                safetensors.numpy.save({k: np.asarray(a, order="C") for k, a in arrays.items()})
            )

    def _path(self, name: str, section: int) -> Path:
        return self._folder / f"{name}-{section}.safetensors"


@contextmanager
def workspace(output: Path, key: str) -> Iterator[Workspace]:
    """Work that was done under another key is discarded. The folder goes once the block has succeeded."""
    folder, line = output.with_name(f"{output.name}.calibration"), f"{key}\n".encode()
    if folder.exists() and not (folder / _KEY).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JaxirError(
            f"{folder} is in the way, and is not a calibration's; move it, or name another output"
        )
    with Journal(folder / _KEY) as journal:
        if list(whole_lines(journal.path)) != [line]:
            for stale in folder.glob("*.safetensors"):
                stale.unlink()
            journal.truncate(0)
            journal.append(line)
        yield Workspace(folder)
        shutil.rmtree(folder)
