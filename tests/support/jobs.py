"""Runs jobs in this process."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.batch.templates import Templates


class Job:
    """Takes rows as a list, a file's text or an Arrow table, and gives the answers."""

    def __init__(self, folder, llm, target="out.jsonl"):
        self.llm, self.source, self.target = llm, folder / "in.jsonl", folder / target

    def write(self, rows):
        if isinstance(rows, pa.Table):
            return pq.write_table(rows, self.source, row_group_size=2)
        lines = [rows] if isinstance(rows, str) else rows
        return self.source.write_text(
            "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines)
        )

    def __call__(self, rows=None, defaults=None, **options):
        if rows is not None:
            self.write(rows)
        templates = Templates(*(options.pop(name, None) for name in ("user", "system", "prompt", "choices")))
        defaults = defaults or {"max_tokens": 4}
        self.tally = run_job(
            lambda: self.llm, self.source, self.target, defaults, templates=templates, **options
        )
        if self.target.read_bytes().startswith(b"PAR1"):
            return pq.read_table(self.target)
        return [json.loads(line) for line in self.target.read_text().splitlines()]
