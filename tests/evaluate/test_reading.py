import csv
import io
import json
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxir import JaxirError
from jaxir.evaluate.batch import json_rows
from jaxir.evaluate.batch.reading import Rows, open_rows

ROWS = [
    {"id": "007", "prompt": 'café; "au", lait\nnoir', "temperature": 0.5, "stop": "1", "note": "=1+1"},
    {"id": "b", "context": "a\u2028b", "choices": [" x", "1"], "note": ""},
    {"id": "c", "context": "", "continuation": " true", "note": "NaN"},
]
COLUMNS = ["id", "prompt", "context", "continuation", "choices", "temperature", "stop", "note"]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if k == "choices" else v for k, v in row.items()} for row in ROWS)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", newline="\n"):
        (tmp_path / "rows").write_text(text, encoding, newline=newline)
        return list(Rows(tmp_path / "rows", "rows"))

    return read


FORMS = {
    "lines": LINES,
    "blank lines": "\n \n" + LINES.replace("}\n", "}\n\n").rstrip(),
    "joined files": LINES.replace("}\n{", "}\n\ufeff{"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "csv": table(),
    "semicolons and decimal commas": "sep=;\n" + table(";").replace("0.5", "0,5"),
    "tabs": table("\t"),
    "title and empty rows": "[Draft] prompts of May,,,\n,,,\n" + table().replace("\nb,", "\n,,,\n\nb,"),
    "capitals": table().replace("id,prompt", "ID, Prompt "),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
def test_files_as_people_save_them(read, form, encoding, newline):
    rows = read(FORMS[form], encoding, newline)
    assert [(row.number, row.fields, row.problem) for row in rows] == [
        (number, fields, None) for number, fields in enumerate(ROWS, 1)
    ]


def test_a_bad_line_spoils_only_itself(read, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 30_000)
    deep = ['{"a":' + "[" * depth + "]" * depth + "}" for depth in (300, 14_000)]
    bad = ['{"prompt": "a', "[1]", *deep, "x" * 70_000, '{"a": "é"}']
    rows = read("\n\n".join(['{"prompt": "a"}', *bad, '{"prompt": "z", "top_k": NaN}']), "cp1252")
    causes = ["not valid JSON", "a JSON object", "200 deep", "200 deep", "30,000 characters", "as UTF-8"]
    assert all(cause in row.problem for cause, row in zip(causes, rows[1:-1], strict=True))
    assert (rows[-1].id, rows[-1].line, rows[-1].fields) == (8, 15, {"prompt": "z", "top_k": None})


def test_a_bad_record_spoils_only_itself(read):
    rows = read('id,prompt\n1,"never closed\n2,one,two\n3,fine\n')
    assert "not valid CSV" in rows[0].problem
    assert "3 cells under 2 columns" in rows[1].problem
    assert (rows[2].line, rows[2].fields) == (4, {"id": "3", "prompt": "fine"})


def test_a_point_that_may_group_thousands_is_not_guessed(read):
    (row,) = read("prompt;max_tokens;top_p\na;2.000;0.500\n")
    assert row.fields == {"prompt": "a", "max_tokens": "2.000", "top_p": 0.5}


def test_commas_in_a_lone_column_and_spaces_after_delimiters(read):
    assert [row.fields["prompt"] for row in read('prompt\nHello, you\n"a, b"\n')] == ["Hello, you", "a, b"]
    assert read('context, continuation\na, " b"\n')[0].fields == {"context": "a", "continuation": " b"}
    assert read("context,continuation\na, b\n")[0].fields == {"context": "a", "continuation": " b"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"prompt": "a"},\n{"prompt": b}]', "line 2: it is not valid JSON"),
        ('[{"prompt": "a"},', "cut short"),
        ("question,answer\na,b\n", "header has one of the columns prompt"),
        ("prompt,Prompt\na,b\n", "two columns named 'prompt'"),
    ],
)
def test_a_file_that_cannot_be_read(read, text, cause):
    with pytest.raises(JaxirError, match=cause):
        read(text)


TEXT = st.text('a"\\[]{},\né')


@given(st.lists(st.dictionaries(TEXT, TEXT | st.integers()) | st.floats(-1e30, 1e30)), st.integers(1, 9))
def test_an_array_is_the_same_in_chunks_of_any_size(values, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", size)
        found = [value for _, value in json_rows.read_values(io.StringIO(json.dumps(values, indent=1)), "")]
    assert [each if isinstance(each, dict) else None for each in found] == [
        each if isinstance(each, dict) else None for each in values
    ]


def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[LINES.encode()]).start()
    with open_rows(pipe) as rows:
        assert [row.fields for row in [*rows, *rows]] == ROWS * 2
