"""What becomes of a row's own fields."""

import json

import pytest

from jaxir import JaxirError
from jaxir.evaluate.batch.job import run_job


@pytest.fixture
def job(tmp_path, tiny):
    def job(text, **options):
        (source := tmp_path / "rows").write_text(text)
        run_job(
            lambda: tiny, source, target := tmp_path / "out", {"max_tokens": 3}, overwrite=True, **options
        )
        return [json.loads(line) for line in target.read_text().splitlines()]

    return job


def test_no_field_passes_for_a_result(job):
    mine = dict.fromkeys(("text", "reasoning", "tool_calls", "best", "cut_tokens", "error"), "mine")
    rows = [{"prompt": "a"}, {"prompt": ""}, {"context": "a", "continuation": "b"}, {}, {"input_text": 1}]
    *answers, both = job("\n".join(json.dumps(row | mine) for row in rows))
    for answer in answers:
        assert [name for name, value in answer.items() if value == "mine"] == [f"input_{n}" for n in mine]
    assert (both["input_text"], both["input_input_text"], "text" in both) == (1, "mine", False)


def test_settings_are_named_and_kept(job, tiny, capsys):
    (answer,) = job("prompt;Temperature;Seed;N;logprobs;note\ngo;1,5;7;1;0;x\n")
    assert "taken as settings: Temperature, Seed, N, logprobs (" in capsys.readouterr().err
    assert answer["text"] == tiny.generate("go", max_tokens=3, temperature=1.5, seed=7).text
    assert [answer[name] for name in ("Temperature", "Seed", "N", "input_logprobs")] == [1.5, 7, 1, 0]


@pytest.mark.parametrize(("column", "value"), [("Temperature", "38.5"), ("N", "250")])
def test_an_implausible_column_stops_the_job_until_it_is_marked_as_data(job, tiny, tmp_path, column, value):
    table = f"prompt,{column},Context\ngo,2,a\ngo,{value},b\n"
    with pytest.raises(JaxirError, match=rf"line 3: .* not {value} \(--data {column} "):
        job(table)
    with pytest.raises(JaxirError, match=f"no column '{column.lower()}'; did you mean '{column}'"):
        job(table, data=[column.lower()])
    assert not (tmp_path / "out").exists()
    plain = tiny.generate("go", max_tokens=3).text
    found = [(each["text"], each[column], each["Context"]) for each in job(table, data=[column, "Context"])]
    assert found == [(plain, "2", "a"), (plain, value, "b")]


def test_an_implausible_field_fails_its_own_row(job):
    rows = '{"prompt": "a", "temperature": 38.5}\n{"prompt": "a", "seed": "wheat"}\n{"prompt": "a"}'
    hot, wheat, plain = job(rows)
    assert ("--data temperature" in hot["error"], "--data seed" in wheat["error"]) == (True, True)
    assert [each["text"] for each in job(rows, data=["temperature", "seed"])] == [plain["text"]] * 3


def test_a_switch_in_a_table(job):
    cells = ("no", "FALSE", "0", "", "Yes", "true", "1", "never")
    *answers, other = job("prompt,allowed_tokens,ignore_eos\n" + "".join(f"a,[256],{c}\n" for c in cells))
    assert [each["finish_reason"] for each in answers] == ["stop"] * 4 + ["length"] * 3
    assert "ignore_eos must be true or false, not 'never'" in other["error"]
