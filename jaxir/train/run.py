"""A whole run: its rows in a seeded order, the held-out loss after each pass, and checkpoints."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, count, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import numpy as np

from jaxir.api.llm import LLM
from jaxir.checks import check_integer, check_number
from jaxir.convert.adapters.files import check_destination, check_format, is_gguf, load_adapter, save_adapter
from jaxir.convert.hf_reader import ADAPTER, ADAPTER_WEIGHTS
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.reading import open_rows
from jaxir.evaluate.identity import model_digest
from jaxir.extras import from_extra
from jaxir.files import check_outputs
from jaxir.progress import track
from jaxir.trace.adapter import MAX_RANK, Adapter, init_adapter
from jaxir.train.checkpoints import CheckpointFile, Progress
from jaxir.train.examples import SUBJECTS, Example, Examples, Overflow, read_examples
from jaxir.train.steps import Trainer

_MOST_HELD_OUT = 256  # rows, unless a share is given
_USUAL_LENGTH = 4096


@dataclass(frozen=True)
class Settings:
    """The options of `jaxir finetune` that its result depends on."""

    rank: int
    alpha: float | None
    targets: Sequence[str] | None
    learning_rate: float
    epochs: int
    steps: int | None
    batch_size: int
    held_out_share: float | None
    max_length: int | None
    overflow: Overflow
    seed: int

    def __post_init__(self) -> None:
        check_integer("--rank", self.rank, 1, MAX_RANK)
        check_number("--learning-rate", self.learning_rate, 1e-12, 1)
        check_number("--held-out-share", self.held_out_share or 0, 0, 0.9)
        check_integer("--seed", self.seed, 0, 2**31 - 1)
        for name in ("epochs", "steps", "batch_size", "max_length"):
            if (value := getattr(self, name)) is not None:
                check_integer(f"--{name.replace('_', '-')}", value, 1, 2**24)


def finetune(
    load: Callable[[], LLM],
    data: Path,
    output: Path,
    settings: Settings,
    *,
    held_out: Path | None,
    start: str | None,
    inputs: Iterable[Path],
    checkpoint_seconds: float,
    overwrite: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Train, or go on from the checkpoint beside `output`, and return the run's figures.

    `start` is an adapter to begin with, and `inputs` are the other files that must not be replaced.
    """
    from_extra("optax", "train")
    checkpoint = CheckpointFile(Path(f"{output.absolute()}.checkpoint"))
    resumes = _check_output(output, checkpoint, chain([data, held_out], inputs), overwrite)
    llm = load()
    model, key = llm.model, jax.random.key(settings.seed)
    adapter = (
        load_adapter(start, model)
        if start
        else init_adapter(model, key, settings.rank, settings.targets, settings.alpha)
    )
    check_format(adapter, model, output)
    rows, held = _read(llm, data, held_out, settings, say)
    per_epoch = math.ceil(len(rows) / settings.batch_size)
    steps = settings.steps or settings.epochs * per_epoch
    trainer = Trainer(model, settings.learning_rate, steps, settings.batch_size)
    digests = {
        "model": f"{model_digest(llm)} {model.backend.activations}",
        "data": _digest([rows, held]),
        "first adapter": _digest(adapter) if start else None,
    }
    run, progress = (
        {"settings": asdict(settings), "digests": digests},
        Progress(0, adapter, trainer.start(adapter)),
    )
    if resumes:
        progress = checkpoint.resume(run, progress)
        say(f"resuming at step {progress.step:,} of {steps:,}")
    else:
        checkpoint.save(run, progress)

    def report(step: int, name: str, loss: float) -> float:
        say(f"step {step:,} of {steps:,}: {name} loss {loss:.4f}")
        return loss

    def evaluate(step: int, adapter: Adapter) -> float | None:
        return report(step, "held-out", trainer.loss(adapter, held)) if held else None

    before = latest = evaluate(0, adapter)
    batches, losses, saved = islice(_batches(rows, settings), progress.step, steps), [], time.monotonic()
    if progress.step == steps:
        latest = evaluate(steps, progress.adapter)
    try:
        for examples in track(batches, "Training", steps - progress.step):
            adapter, state, loss = trainer.step(progress.adapter, progress.optimiser, examples)
            if not math.isfinite(loss):
                raise JaxirError(f"the loss is {loss} at step {progress.step + 1:,}; lower --learning-rate")
            progress = Progress(progress.step + 1, adapter, state)
            losses.append(loss)
            ends_pass = progress.step % per_epoch == 0 or progress.step == steps
            if is_due := time.monotonic() >= saved + checkpoint_seconds:
                checkpoint.save(run, progress)
                saved = time.monotonic()
            if is_due or ends_pass:
                report(progress.step, "training", fmean(losses))
                losses.clear()
            if ends_pass:
                latest = evaluate(progress.step, adapter)
    finally:
        checkpoint.save(run, progress)
    save_adapter(progress.adapter, model, output)
    checkpoint.path.unlink()
    return {"rows": len(rows), "steps": steps, "held_out_loss_before": before, "held_out_loss": latest}


def _batches(rows: list[Examples], settings: Settings) -> Iterator[list[Example]]:
    """Pass after pass, each in an order of its own."""
    for epoch in count():
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(rows))
        for start in range(0, len(rows), settings.batch_size):
            yield [each for row in order[start : start + settings.batch_size] for each in rows[row]]


def _check_output(
    output: Path, checkpoint: CheckpointFile, inputs: Iterable[Path | None], overwrite: bool
) -> bool:
    """Before any work. Says whether there is a run to resume."""
    files = [output] if is_gguf(output) else [output / ADAPTER_WEIGHTS, output / ADAPTER]
    check_outputs([*files, checkpoint.path], inputs)
    check_destination(output)
    resumes = checkpoint.exists() and not overwrite
    if not (resumes or overwrite) and any(each.exists() for each in files):
        raise JaxirError(f"{output} exists already; --overwrite replaces it once the run has finished")
    return resumes


def _read(
    llm: LLM, data: Path, held_out: Path | None, settings: Settings, say: Callable[[str], None]
) -> tuple[list[Examples], list[Example]]:
    """The rows to train on, and the examples that are held out."""

    def read(path: Path) -> list[Examples]:
        limit = min(settings.max_length or _USUAL_LENGTH, llm.model.plan.ctx)
        with open_rows(path, subjects=SUBJECTS) as rows:
            found, skipped = read_examples(rows, llm._prompts, limit, settings.overflow)
        if skipped:
            say(f"{rows.name}: skipped {skipped:,} of {skipped + len(found):,} rows as too long")
        return found

    rows, held = (read(data), read(held_out)) if held_out else _split(read(data), settings)
    learned = sum(each.learned for row in rows for each in row)
    say(f"{len(rows):,} rows with {learned:,} tokens to learn; {len(held):,} held out")
    return rows, [each for row in held for each in row]


def _split(rows: list[Examples], settings: Settings) -> tuple[list[Examples], list[Examples]]:
    """Copies of a row stay on one side."""
    digests = list(map(_digest, rows))
    distinct, share = list(dict.fromkeys(digests)), settings.held_out_share
    wanted = min(0.1 * len(distinct), _MOST_HELD_OUT) if share is None else share * len(distinct)
    drawn = np.random.default_rng(settings.seed).permutation(len(distinct))
    held = {distinct[each] for each in drawn[: min(math.ceil(wanted), len(distinct) - 1)]}
    kept = [row for row, digest in zip(rows, digests, strict=True) if digest not in held]
    return kept, [row for row, digest in zip(rows, digests, strict=True) if digest in held]


def _digest(tree: Any) -> str:
    leaves, structure = jax.tree.flatten(tree)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in map(np.asarray, leaves):
        digest.update(str(leaf.shape).encode() + leaf.tobytes())
    return digest.hexdigest()
