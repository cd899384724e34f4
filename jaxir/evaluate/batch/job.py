"""Checks a job's input, and runs the job from wherever it had got to."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, tee
from pathlib import Path
from typing import Any

from jaxir.api.llm import LLM
from jaxir.engine.options import Options
from jaxir.errors import JaxirError
from jaxir.evaluate.batch import survey
from jaxir.evaluate.batch.admission import Overflow
from jaxir.evaluate.batch.answers import Answerer
from jaxir.evaluate.batch.gold import Gold
from jaxir.evaluate.batch.images import files_of_rows
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.markers import with_plain_cells
from jaxir.evaluate.batch.meter import metered
from jaxir.evaluate.batch.order import by_prefix
from jaxir.evaluate.batch.output import Tally
from jaxir.evaluate.batch.reading import Rows, open_rows
from jaxir.evaluate.batch.rows import SUBJECTS, Json, Row
from jaxir.evaluate.batch.storage import Storage, files_of_job
from jaxir.evaluate.batch.tables import KNOWN, field_name
from jaxir.evaluate.batch.templates import NO_TEMPLATES, Templates
from jaxir.evaluate.hosts import ALONE, Hosts
from jaxir.evaluate.identity import arithmetic, former_digests, model_digest
from jaxir.files import check_outputs


@dataclass(frozen=True)
class Job:
    """What is asked, of any model. Make one with `open_job`."""

    source: Path
    rows: Rows
    found: survey.Survey
    defaults: Json
    templates: Templates
    gold: Gold | None
    overflow: Overflow

    def files(self) -> Iterator[Path]:
        """The input, and the images that it names."""
        return chain([self.source], self._images())

    def _images(self) -> Iterator[Path]:
        return files_of_rows(self.source.parent, self.rows if "image" in self.found.names else ())

    def announce(self, resumes: bool = False) -> None:
        """Say how the input is read. A new job whose settings look like data is refused."""
        if self.found.doubt and not resumes:
            raise JaxirError(self.found.doubt)
        survey.announce(self.found, self.templates, self.gold)

    def manifest(self, llm: LLM) -> Manifest:
        Options.parse(self.defaults, llm.model)  # which would otherwise fail every row
        settings = self.defaults | arithmetic(llm) | {"overflow": self.overflow} | self.templates.given
        if self.gold:
            settings |= {"gold": self.gold.column, "gold's reading": self.gold.preferred}
        if vision := llm._prompts.vision:
            settings["image_encoder"] = vision.digest
        settings |= {f"adapter {name}": llm._weights.adapters.digests[name] for name in llm.adapters}
        return Manifest(
            self.found.digest, self.found.count, model_digest(llm), json.loads(json.dumps(settings))
        )

    def run(
        self,
        load: Callable[[], LLM],
        target: Path,
        *,
        inputs: Iterable[Path | None] = (),
        retry_errors: bool = False,
        overwrite: bool = False,
        hosts: Hosts = ALONE,
        quiet: bool = False,
    ) -> Tally:
        """Every process reads the input, and the first alone touches the output. Gives the whole job's tally.

        `inputs` are the job's other files, such as the model's. With `quiet`, the caller has announced it.
        """
        with ExitStack() as stack:
            if hosts.leads:
                check_outputs(files_of_job(target, overwrite), chain(self.files(), inputs))
                storage = Storage(target, stack, self.rows, self.source.parent, overwrite)
                if not quiet:
                    self.announce(storage.resumes)
            manifest = self.manifest(llm := load())
            llm, templates = with_plain_cells(llm, self.templates)
            hosts.agree({"input": manifest.input, "model": manifest.model, **manifest.settings})
            if hosts.count > 1:  # a row that failed on one alone would leave its team out of step
                hosts.agree({"images": sum(file.stat().st_size for file in self._images())})

            progress = storage.resume(manifest, former_digests(llm), retry_errors) if hosts.leads else None
            written, again, held = hosts.gather(progress)[0]
            again, held = set(again), set(held)
            due = (row for row in self.rows if row.number > written or row.number in again)
            ordered = by_prefix(templates.fill(row) for row in due if row.number not in held)
            answerer = Answerer(llm, self.defaults, self.overflow, self.source.parent, self.gold)
            answers = hosts.share(ordered, lambda rows: _numbered(answerer, rows))
            answers = metered(answers, manifest.rows, written - len(again) + len(held))
            if hosts.leads:
                storage.write(answers)
            for _ in answers:
                pass
            return Tally(**hosts.gather(asdict(storage.finish(manifest)) if hosts.leads else None)[0])


@contextmanager
def open_job(
    source: Path,
    defaults: Json,
    *,
    data: Iterable[str] = (),
    templates: Templates = NO_TEMPLATES,
    gold: str | None = None,
    overflow: Overflow = "error",
) -> Iterator[Job]:
    """Reads all of the input, so that a missing column or a broken template is named before any work.

    `defaults` are keywords of `generate`. `data` names fields that are only copied, and `gold` the one with
    each row's right answer.
    """
    defaults, data = defaults | {"seed": defaults.get("seed") or 0}, list(data)
    read = templates.columns | ({gold} if gold is not None else set())
    # A column that a template reads is no setting, whatever its name. Nor is `body` then a request.
    plain = {name for name in read if field_name(name) in KNOWN - {"id", "choices"}}
    plain |= {"body", *["choices"] * bool(defaults.get("schema"))} if templates else set()
    needs = [*(("--data", name) for name in data), *templates.needs()]
    needs += [] if gold is None else [("--gold", gold)]
    with open_rows(source, {*data, *plain}, (*SUBJECTS, "image") if templates else SUBJECTS, needs) as rows:
        survey.check(rows, found := survey.survey(rows, {*data, *read}), templates)
        templates.check(rows, rows.name)
        grader = None if gold is None else Gold(gold)
        if grader and (found.scores_choices or "choices" in found.data or templates.choices):
            grader.learn(map(Templates(choices=templates.choices).fill, rows))
        yield Job(source, rows, found, defaults, templates, grader, overflow)


def run_job(
    load: Callable[[], LLM],
    source: Path,
    target: Path,
    defaults: Json,
    *,
    inputs: Iterable[Path | None] = (),
    retry_errors: bool = False,
    overwrite: bool = False,
    hosts: Hosts = ALONE,
    **asked: Any,
) -> Tally:
    """`open_job`, which takes the other keywords, and then `Job.run`."""
    with open_job(source, defaults, **asked) as job:
        return job.run(
            load, target, inputs=inputs, retry_errors=retry_errors, overwrite=overwrite, hosts=hosts
        )


def _numbered(answerer: Answerer, rows: Iterable[Row]) -> Iterator[tuple[int, Json]]:
    asked, answered = tee(rows)
    return ((row.number, answer) for answer, row in zip(answerer.answer_all(asked), answered, strict=True))
