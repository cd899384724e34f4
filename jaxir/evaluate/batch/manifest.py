"""What a job was started with, kept beside its output, so that it resumes only as the same job."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from jaxir.errors import JaxirError
from jaxir.evaluate.batch.rows import Json
from jaxir.files import read_text, replacing

FORMAT = "jaxir batch"
VERSION = 1
"""Of the manifest, and of the output that it describes."""

_CURES = ("ctx", "overflow")
_IF_GIVEN = ("user", "system", "prompt", "choices", "gold")


@dataclass(frozen=True)
class Manifest:
    input: str
    """A digest of the rows."""
    rows: int
    model: str
    settings: Json
    answered: str | None = None
    """Once the job has finished, a digest of the rows that did not fail."""
    retrying: bool = False
    """Whether a retry has begun, since its file cannot show whose it is while it is empty."""

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            stored = json.loads(read_text(path))
            if stored["format"] == FORMAT and stored["version"] != VERSION:
                raise JaxirError(
                    f"{path} has the format version {stored['version']}, which needs a later jaxir"
                )
            manifest = Manifest(
                **{each.name: stored[each.name] for each in fields(Manifest) if each.name in stored}
            )
            if stored["format"] == FORMAT and isinstance(manifest.settings, dict):
                return manifest
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise JaxirError(f"{path} is not the manifest of a job; move it, or give the output another name")

    def write(self, path: Path) -> None:
        with replacing(path) as temporary:
            temporary.write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2))

    def changes(self, now: "Manifest", answered: str | None) -> list[str]:
        """What keeps the job from going on as `now`.

        A retry passes the digest that the rows that did not fail have now. It may change what could cure
        the others: their own fields, and the room that they have.
        """
        mended = answered is not None and (answered, now.rows) == (self.answered, self.rows)
        changes = (
            ["the input has changed, or what --data names"] if now.input != self.input and not mended else []
        )
        if now.model != self.model:
            changes.append("the model has changed")
        settings = dict.fromkeys(_IF_GIVEN) | self.settings  # any other that a later jaxir added is no change
        for name, before in settings.items():
            if (value := now.settings.get(name)) != before and not (answered and name in _CURES):
                changes.append(f"{name} was {json.dumps(before)} and is now {json.dumps(value)}")
        return changes
