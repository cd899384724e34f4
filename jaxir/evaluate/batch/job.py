"""Runs a job from wherever it had got to."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from jaxir.api.llm import LLM
from jaxir.engine.options import Options
from jaxir.errors import JaxirError
from jaxir.evaluate.batch import survey
from jaxir.evaluate.batch.admission import Overflow
from jaxir.evaluate.batch.answers import Answerer
from jaxir.evaluate.batch.images import files_of_rows
from jaxir.evaluate.batch.manifest import Manifest
from jaxir.evaluate.batch.output import Tally
from jaxir.evaluate.batch.reading import open_rows
from jaxir.evaluate.batch.rows import Json
from jaxir.evaluate.batch.storage import Storage, files_of_job
from jaxir.evaluate.hosts import ALONE, Hosts
from jaxir.evaluate.identity import arithmetic, former_digests, model_digest
from jaxir.files import check_outputs
from jaxir.progress import track


def run_job(
    load: Callable[[], LLM],
    source: Path,
    target: Path,
    defaults: Json,
    *,
    data: Iterable[str] = (),
    inputs: Iterable[Path | None] = (),
    overflow: Overflow = "error",
    retry_errors: bool = False,
    overwrite: bool = False,
    hosts: Hosts = ALONE,
) -> Tally:
    """Every process reads the input, and the first alone touches the output. Gives the whole job's tally.

    `data` names fields that are only copied. `inputs` are the job's other files, such as the model's.
    """
    defaults = defaults | {"seed": defaults.get("seed") or 0}
    with open_rows(source, data) as rows, ExitStack() as stack:
        survey.check(rows, found := survey.survey(rows))
        if hosts.leads:
            images = files_of_rows(source.parent, rows if "image" in found.names else ())
            check_outputs(files_of_job(target), chain([source], inputs, images))
            storage = Storage(target, stack, rows, source.parent, overwrite)
            if found.doubt and not storage.resumes:
                raise JaxirError(found.doubt)
            survey.announce(found)
        llm = load()
        Options.parse(defaults, llm.model)  # which would otherwise fail every row
        settings = json.loads(json.dumps(defaults | arithmetic(llm) | {"overflow": overflow}))
        if vision := llm._prompts.vision:
            settings["image_encoder"] = vision.digest
        settings |= {f"adapter {name}": llm._weights.adapters.digests[name] for name in llm.adapters}
        manifest = Manifest(found.digest, found.count, model_digest(llm), settings)
        hosts.agree({"input": found.digest, "model": manifest.model, **settings})

        progress = storage.resume(manifest, former_digests(llm), retry_errors) if hosts.leads else None
        start, end, failed = hosts.gather(progress)[0]
        again = set(failed)
        due = (row for row in rows if row.number > end or row.number in again)
        answers = hosts.share(due, Answerer(llm, defaults, overflow, source.parent).answer_all)
        answers = iter(track(answers, "Resuming" if start else "Running", found.count - end + len(again)))
        if hosts.leads:
            storage.write(answers, start)
        else:
            for _ in answers:
                pass
        return Tally(**hosts.gather(asdict(storage.finish(manifest)) if hosts.leads else None)[0])
