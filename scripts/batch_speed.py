"""Measure five-shot, four-choice scoring beside the harness's hf back end, and how a job grows with its rows.

python scripts/batch_speed.py FOLDER Q8_0.gguf

FOLDER is the model in Hugging Face's form, or its hub name. Run it from the checkout, on an otherwise idle
machine, after `make references`. Its task and its tiny model come from the tests.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))

from tests.support import models, tasks

_WARM_UP = 4 * 2  # requests, of two further questions


def back_ends(source: str, files: list[str]) -> Iterator[tuple[str, Any]]:
    from lm_eval.models.huggingface import HFLM

    from jaxir.evaluate.harness import JaxirLM

    for size in (1, 8):
        yield f"hf, f32, batches of {size}", HFLM(source, dtype="float32", device="cpu", batch_size=size)
    yield "jaxir, exact", JaxirLM(source, precision="exact")
    for file in files:
        yield f"jaxir, {Path(file).name}", JaxirLM(file)


def five_shot(source: str, files: list[str], count: int, folder: Path) -> None:
    """Each question has its own examples, as the harness draws them, so questions share no prefix."""
    from jaxir.evaluate.harness.tasks import find_tasks

    found = find_tasks([str(tasks.write_task(folder, "choice", count + 2, num_fewshot=5))])
    (task,) = found.manager.load(found.names)["tasks"].values()
    task.set_fewshot_seed(0)
    task.build_all_requests()
    best, expected = float("inf"), None
    for name, model in back_ends(source, files):
        model.loglikelihood(task.instances[:_WARM_UP], disable_tqdm=True)
        start = time.perf_counter()
        results = model.loglikelihood(task.instances[_WARM_UP:], disable_tqdm=True)
        seconds, scores = time.perf_counter() - start, np.array(results)[:, 0]
        if name.startswith("hf"):
            best, expected = min(best, seconds), scores
        print(
            f"{name}: {count / seconds:.2f} questions/s, {best / seconds:.1f} times the best hf so far, "
            f"scores within {np.abs(scores - expected).max():.1e}"
        )
    print(f"a context has about {len(model.tok_encode(task.instances[0].args[0]))} tokens")


def growth(counts: list[int], folder: Path) -> None:
    """The whole command, on a model so small that the job's own costs show. The first run compiles."""
    model, rng = models.write_llama(folder / "tiny.gguf"), random.Random(0)
    for label, count in [("cold", counts[0]), *(("warm", count) for count in counts)]:
        with (folder / "in.jsonl").open("w") as file:
            for number in range(count):
                each = tasks.document(rng)
                row = {"context": each["question"], "choices": each["choices"]}
                print(json.dumps(row if number % 4 else {"prompt": each["question"]}), file=file)
        arguments = ["batch", "in.jsonl", "-o", "out.jsonl", "-m", str(model), "-n", "8", "--overwrite"]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxir", *arguments],
            cwd=folder,
            env=os.environ | {"JAXIR_CACHE": str(folder)},
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert not status, "the job failed"
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{count:,} rows, {label}: {time.perf_counter() - start:.1f} s, {peak / 1e6:.0f} MB at peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a Hugging Face folder or hub name")
    parser.add_argument("files", nargs="*", help="GGUF files of the same model")
    parser.add_argument("--questions", type=int, default=8, help="how many to time; 0 for none")
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 10_000], help="sizes of job")
    given = parser.parse_args()
    os.environ.update(tasks.OFFLINE)
    with tempfile.TemporaryDirectory() as folder:
        if given.rows:  # first, as a child's peak memory starts from its parent's
            growth(given.rows, Path(folder))
        if given.questions:
            five_shot(given.source, given.files, given.questions, Path(folder))


if __name__ == "__main__":
    main()
