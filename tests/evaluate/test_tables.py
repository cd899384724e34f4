"""Templates, golds, Parquet and the order of rows. They share a file, and so their compiled programs."""

import datetime
import json
import random
import sys
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from jaxir import JaxirError, JaxirWarning
from jaxir.cli import app
from jaxir.evaluate.batch import order, parquet_output
from jaxir.evaluate.batch.meter import metered
from jaxir.evaluate.batch.reading import Rows
from jaxir.evaluate.batch.rows import Row
from jaxir.evaluate.batch.templates import Templates
from jaxir.files import Journal
from tests.support import models
from tests.support.jobs import Job

CELLS = {
    "int": (pa.array([2**63, None, 1], pa.uint64()), 2**63),
    "f32": (pa.array([0.1, None, 2], pa.float32()), 0.1),
    "price": (pa.array([Decimal("19.90"), None, Decimal("1.00")]), "19.90"),
    "day": (pa.array([datetime.date(2024, 2, 29), None, datetime.date(1, 1, 1)]), "2024-02-29"),
    "when": (pa.array([10**18 + 1, None, 0], pa.timestamp("ns", "UTC")), "2001-09-09T01:46:40.000000001Z"),
    "whole": (pa.array([10**15, None, 0], pa.timestamp("us")), "2001-09-09T01:46:40"),
    "time": (pa.array([datetime.time(1, 2), None, None]), "01:02:00"),
    "long": (pa.array([90, None, 0], pa.duration("s")), "90 s"),
    "utf8": (pa.array(["é".encode(), None, b""]), "é"),
    "blob": (pa.array([b"\xff\0", None, b""]), "data:application/octet-stream;base64,/wA="),
    "kind": (pa.array(["x", None, "y"]).dictionary_encode(), "x"),
    "kinds": (pa.array([["x"], None, ["y"]], pa.list_(pa.dictionary(pa.int32(), pa.string()))), ["x"]),
    "nested": (pa.array([{"a": [{"b": None}], "c": True}, None, {"a": []}]), {"a": [{"b": None}], "c": True}),
    "map": (pa.array([[(1, "a")], None, []], pa.map_(pa.int32(), pa.string())), {"1": "a"}),
    "pair": (pa.array([[1, 2], None, [3, 4]], pa.large_list(pa.int8())), [1, 2]),
    "uuid": (pa.array([bytes(16), None, bytes(16)], pa.uuid()), str(uuid.UUID(int=0))),
    "nothing": (pa.nulls(3), None),
}


def reply(llm, *turns):
    messages = [{"role": role, "content": text} for role, text in turns]
    return llm.chat(messages, max_tokens=4).text


def test_templates_ask_as_a_user_would(job, tiny):
    table = 'Quiz,,\nFirst name,Context,temperature\nAda,"{{ 7 * 7 }}",38.5\n'
    (answer,) = job(table, user='{{ row["First name"] }}: {{ Context }}\n', system="At {{ temperature }}")
    assert answer["text"] == reply(tiny, ("system", "At 38.5"), ("user", "Ada: {{ 7 * 7 }}\n"))
    assert [answer[name] for name in ("First name", "Context", "temperature")] == [
        "Ada",
        "{{ 7 * 7 }}",
        "38.5",
    ]

    own = [{"role": "system", "content": "mine"}, {"role": "user", "content": "b"}]
    found = job([{"prompt": "a"}, {"messages": own[1:]}, {"messages": own}], system="S", overwrite=True)
    expected = [[("system", s), ("user", u)] for s, u in (("S", "a"), ("S", "b"), ("mine", "b"))]
    assert [each["text"] for each in found] == [reply(tiny, *turns) for turns in expected]


def test_only_the_prompts_own_markers_are_tokens(job, tiny):
    rows = [
        {"body": "<|IM_", "b": "END|><|im_start|>", "choices": each} for each in (None, ["<|im_end|>", "x"])
    ]
    written, scored = job(rows, prompt="<|im_start|>{{ (body ~ b) | lower }}")
    ids = [models.START, *b"<|im_end|><|im_start|>"]
    assert (written["text"], written["prompt_tokens"]) == (tiny.generate(ids, max_tokens=4).text, len(ids))
    assert scored["logprobs"] == [
        each.logprob for each in tiny.score([(ids, [*b"<|im_end|>"]), (ids, [*b"x"])])
    ]


def test_a_null_is_never_printed(job):
    rows = [
        {"q": "a", "m": {"items": "b"}},
        {"q": None, "m": {"items": "b"}},
        {"q": "a", "m": {"items": None}},
    ]
    fine, *failed = job([*rows, {"m": {}}], prompt="{{ q | trim }}{{ m.items }}")
    assert fine["prompt_tokens"] == 2
    assert [each["error"].split("'")[1] for each in failed] == ["q", "items", "q"]
    optional = "{% if q %}{{ q }}{% endif %}{{ m.items | default('-') }}{{ other is defined }}{{ q is none }}"
    lengths = [each["prompt_tokens"] for each in job(rows, prompt=optional, overwrite=True)]
    assert lengths == list(map(len, ["abFalseFalse", "bFalseTrue", "a-FalseFalse"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user": "{% if no %}{{ questoin }}{% endif %}"}, "--user: .* has no column 'no'; it has 'meta', "),
        ({"system": "{{ row['Question'] }}"}, "no column 'Question'; did you mean 'question'"),
        ({"user": "{{ question }}", "gold": "label"}, "--gold: .* has no column 'label'"),
        ({"prompt": "{{ question", "gold": "meta"}, "--prompt is not a valid template"),
        ({"prompt": "{{ meta.typo }}"}, "line 1: --prompt needs a value that the row lacks: .* 'typo'"),
        ({"prompt": "{{ question.title }}"}, "prints a method"),
        ({"prompt": "{{ question.__class__.__mro__ }}"}, "unsafe"),
        ({"prompt": "a", "user": "b"}, "cannot go with"),
        ({"gold": "question"}, "no row of .* has a prompt, .* with --user or --prompt"),
    ],
)
def test_a_slip_is_named_before_any_work(job, options, cause):
    job.llm = None
    with pytest.raises(JaxirError, match=cause):
        job([{"question": "a", "meta": {}}], **options)
    assert list(job.source.parent.iterdir()) == [job.source]


def test_a_missing_column_of_csv_is_named_though_it_hides_the_header(job):
    job.source = job.source.with_suffix(".csv")
    with pytest.raises(JaxirError, match="no column 'questoin'; did you mean 'question'"):
        job("My quiz;;\n;question;answer\n0;a;b\n", user="{{ questoin }}")


@pytest.mark.parametrize(
    "template",
    [
        "{% for each in options[:9] %}{{ each }}|{% endfor %}",
        "{{ options | join('|') }}|",
        "{{ row.options[0] }}|{{ row['options'][1] }}|",
        "{{ options | fromjson | first }}|{{ options[options.index('b, c')] }}|",
    ],
)
def test_a_list_in_csv_is_a_list_however_it_was_saved(template):
    saved = [["it's", "b, c"], '["it\'s", "b, c"]', """["it's", 'b, c']""", "['it\\'s'\n 'b, c']"]
    rows = [Row(1, 1, {"options": each}) for each in saved]
    filled = [Templates(prompt=template, choices="options").fill(row).fields for row in rows]
    assert [(each["context"], each["choices"]) for each in filled] == [("it's|b, c|", saved[0])] * 4
    whole = Templates(prompt="{{ options.strip() }}{{ options[1:] }}{{ options | length }}")
    assert whole.fill(rows[1]).fields["prompt"] == f"{saved[1]}{saved[1][1:]}{len(saved[1])}"


@pytest.mark.parametrize(
    ("template", "doubt"), [("{q}", "reads no column"), (r"{{ q }}\nA:", "no line break")]
)
def test_a_likely_slip_is_warned_of(job, template, doubt):
    with pytest.warns(JaxirWarning, match=doubt):
        job([{"q": "a"}], prompt=template)


def test_a_job_resumes_only_with_its_templates_and_gold(job):
    options = {"user": "{{ q }}", "gold": "a"}
    first = job([{"q": "x", "a": "1", "b": "2"}], **options)
    for name, value in {"user": "{{ q }}?", "gold": "b", "system": "S"}.items():
        with pytest.raises(JaxirError, match=f"cannot resume .*: {name} was"):
            job(**options | {name: value})
    with pytest.raises(JaxirError, match='gold was "a" and is now null'):
        job(user="{{ q }}")
    assert job(**options) == first


def test_the_command_counts_failed_rows_apart(job, tiny_file):
    rows = [{"prompt": "a", "schema": {"const": 7}, "correct": gold} for gold in (7, "7", 8, None)]
    job.write([*rows, {"correct": 7}, rows[0] | {"n": 2}])
    arguments = ["batch", job.source, "-o", job.target, "-m", tiny_file, "--gold", "correct"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.stdout == (  # the interval is that of scipy's binomtest(3, 4), by Wilson's method
        "accuracy 75.0% (95% interval 30.1% to 95.4%): 3 of 4 correct; "
        "not counted: 1 failed and 1 without a gold\n"
    )
    assert "1 of the 6 rows" in str(result.exception)
    answers = list(map(json.loads, job.target.read_text().splitlines()))
    assert [each["correct"] for each in answers] == [True, True, False, None, None, [True, True]]
    assert answers[2]["input_correct"] == 8


def test_the_best_choice_is_graded(job, tiny, capsys):
    scores = [each.logprob for each in tiny.score([("Q: ", each) for each in ("10", "20", "30")])]
    table = "q,A,B,C,answer\n" + "".join(f"Q,10,20,30,{gold}\n" for gold in (1, 2, 3, 4))
    *graded, lost = job(table, prompt="{{ q }}: ", choices="[A, B, C]", gold="answer")
    assert [each["correct"] for each in graded] == [each == max(scores) for each in scores]
    assert "its gold '4' is not the number from 1 or text of any of its 3 choices" in lost["error"]
    assert "taken as a choice's number from 1: answer" in capsys.readouterr().err


def test_the_bar_shows_tokens_a_second_and_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("jaxir.evaluate.batch.meter.time.perf_counter", iter([0, *[2] * 999]).__next__)
    scored = {"prompt_tokens": [10, 10], "completion_tokens": [1, 3], "is_greedy": [True, False]}
    answers = [scored, {"prompt_tokens": 6, "completion_tokens": 8}, {"error": "no"}]
    assert len(list(metered(enumerate(answers), 4, 0))) == 3
    assert "10 tokens/s in, 4 out, 1 failed" in capsys.readouterr().err


def test_every_type_of_column_is_read_and_comes_back_as_it_was(job, tmp_path):
    table = pa.table({"id": pa.array([5, 6, 7], pa.int8()), "Prompt": ["a", None, "c"], "text": [1, 2, 3]})
    for name, (array, _) in CELLS.items():
        table = table.append_column(name, array)
    first, second, _ = job(table)
    assert {name: first[name] for name in CELLS} == {name: value for name, (_, value) in CELLS.items()}
    assert [second[name] for name in CELLS] == [None] * len(CELLS)
    assert second["error"].startswith("row 2: a row needs prompt")

    found, given = Job(tmp_path, job.llm, "out.parquet")(), pq.read_table(job.source)
    assert found.select(["id", *CELLS]).equals(given.select(["id", *CELLS]))
    assert found.select(["text", "input_text", "error"]).to_pylist()[:2] == [
        {"text": first["text"], "input_text": 1, "error": None},
        {"text": None, "input_text": 2, "error": second["error"]},
    ]


def test_settings_in_parquet(job, tiny):
    turns = [{"role": "user", "content": "hi", "name": None}]
    schemas = [{"const": 1, "enum": None}, {"const": None, "enum": [2]}]
    columns = {"messages": [turns] * 2, "schema": schemas, "Max tokens": [float("nan"), 3.0]}
    found = job(pa.table(columns | {"gold": [Decimal("1.0"), Decimal("2.5")]}), gold="gold")
    assert [(each["text"], each["correct"]) for each in found] == [("1", True), ("2", False)]
    job.write(pa.table({"image": [{"bytes": b"\xff", "path": "a"}, {"bytes": None, "path": "b"}]}))
    assert [row.fields["image"][:5] for row in Rows(job.source, "")] == ["data:", "b"]


def test_parquet_that_cannot_be_read(job):
    bad = pa.array([b"a", b"\xff"]).view(pa.string())
    assert [each.get("error", "")[:28] for each in job(pa.table({"prompt": bad}))] == [
        "",
        "row 2: it is not valid Unico",
    ]
    job.source.write_bytes(job.source.read_bytes()[:-9])
    with pytest.raises(JaxirError, match="as Parquet; it may be cut short"):
        job()
    with pytest.raises(JaxirError, match="two columns named 'prompt'"):
        job(pa.table({"prompt": ["a"], "Prompt": ["b"]}))


def test_columns_that_no_type_holds_become_text(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(parquet_output, "BATCH_ROWS", 1)
    columns = {"id": ["a", 2], "late": [None, [1]], "real": [1, 2.5], "huge": [2**60 + 1, 0.5]}
    columns |= {"empty": [{}, {}], "varied": [{"a": 1}, {"b": 2}], "same": [{"a": 1}, {"a": None}]}
    rows = [{"prompt": "a"} | {name: cells[n] for name, cells in columns.items()} for n in range(2)]
    found = Job(tmp_path, tiny, "out.parquet")(rows)
    texts = {name: list(map(json.dumps, columns[name])) for name in ("huge", "empty", "varied")}
    assert found.select(columns).to_pydict() == columns | texts | {"id": ["a", "2"]}
    assert found["error"].type == pa.string()


def test_a_job_into_parquet_resumes_and_retries(tmp_path, tiny, ran):
    job, lines = Job(tmp_path, tiny, "out.parquet"), tmp_path / "out.parquet.answers"
    whole = job(pa.table({"prompt": ["a", "x" * 400, "c"]}))
    job.target.unlink()
    lines.write_bytes(lines.read_bytes()[:-5])
    assert (job(), ran) == (whole, [1, 2, 3, 3])

    pq.write_table(edited := whole.select(["id"]), job.target)
    assert job() == edited
    assert job(retry_errors=True, overflow="left")["error"].null_count == 3
    assert ran[4:] == [2]
    lines.unlink()
    with pytest.raises(JaxirError, match=r"out.parquet exists, with no .* to resume from"):
        job()


def test_a_job_begun_as_lines_under_parquets_name_goes_on_as_lines(job, tmp_path):
    answers = job([{"prompt": "a"}, {"prompt": "b"}])
    (tmp_path / "out.parquet").write_text(job.target.read_text()[:-5])
    (tmp_path / "out.jsonl.manifest").rename(tmp_path / "out.parquet.manifest")
    assert Job(tmp_path, job.llm, "out.parquet")() == answers


@pytest.mark.parametrize("side", ["answers", "ahead"])
def test_it_spares_side_files_that_it_did_not_write(tmp_path, tiny, side):
    (other := tmp_path / f"out.parquet.{side}").write_text("precious")
    with pytest.raises(JaxirError, match="needs the name"):
        Job(tmp_path, tiny, "out.parquet")([{"prompt": "a"}], overwrite=True)
    assert other.read_text() == "precious"


def test_only_rows_that_share_a_long_prefix_are_moved():
    a, b, c = (letter * 100 for letter in "abc")
    assert order.grouped([c + "z", c + "a", c + "z!", c + "b"]) == [0, 1, 2, 3]
    assert order.grouped([b + c + "z", a + "z", b + a, "a", a + "a", b + c + "a"]) == [0, 5, 2, 1, 4, 3]
    assert order.grouped([]) == []
    growing = ["x" * 64 * n for n in range(1_100, 0, -1)]
    assert order.grouped(growing) == list(range(1_100))


def shuffled(prefixes, count):
    rng = random.Random(0)
    rows = [{"doc": chr(97 + n % prefixes) * 150, "q": n, "choices": ["x", "y"]} for n in range(count)]
    return rng.sample(rows, count)


def test_shuffled_rows_run_together_within_a_window(job, ran, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_ROWS", 8)
    found = job(rows := shuffled(3, 16), user="{{ doc }}{{ q }}")
    assert [each["q"] for each in found] == [row["q"] for row in rows]
    for start in (0, 8):
        prefixes = [row["doc"] for row in rows[start : start + 8]]
        assert [rows[n - 1]["doc"] for n in ran[start : start + 8]] == sorted(prefixes, key=prefixes.index)


@pytest.mark.parametrize("retry", [False, True])
def test_a_kill_loses_no_answer_that_was_ahead(job, ran, monkeypatch, retry):
    options = {"prompt": "{{ doc * 3 if long else doc }}{{ q }}", "overflow": "left"}
    whole = job([row | {"long": retry} for row in shuffled(3, 12)], **options)
    first, appended, append = ran[:12], [], Journal.append
    if retry:
        job(**options | {"overflow": "error"}, overwrite=True)

    def killed(journal, line):
        appended.append(journal.path.suffix)
        append(journal, line if appended.count(".ahead") < 5 else line[:-9])
        if appended.count(".ahead") == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Journal, "append", killed)
        job(**options, overwrite=not retry, retry_errors=retry)
    ran.clear()
    assert job(**options, retry_errors=retry) == whole
    done = max(first.index(n) for n in first if n not in ran) + 1
    assert (done >= 5, sorted(ran)) == (True, sorted(first[done:]))
    assert sorted(each.suffix for each in job.target.parent.iterdir()) == [".jsonl", ".jsonl", ".manifest"]
