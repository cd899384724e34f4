import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from tests.support import models

TREE = "fixed:width=2,depth=2,nodes=7"


def speculate(*arguments):
    result = CliRunner().invoke(app, ["speculate", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def repeat_last(ids):
    return [ids[-1], 1], [-1, -1]


def tangled(ids):
    return [1, 2], [1, 0]


@pytest.fixture(scope="module")
def experiment(tiny_file, tmp_path_factory):
    """The model drafts for itself, so every first child is accepted."""
    folder = tmp_path_factory.mktemp("experiment")
    rows = [
        {"turns": ["one"], "category": "a|b"},
        {"prompt": "two", "category": "a|b"},
        {"messages": [{"role": "user", "content": "three"}]},
    ]
    (folder / "prompts.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    printed = speculate(
        *(
            folder / "prompts.jsonl",
            "-m",
            tiny_file,
            "--draft",
            tiny_file,
            "-n",
            24,
            "--ignore-eos",
            "--show",
            2,
        ),
        *(
            "--policy",
            TREE,
            "--policy",
            "fixed:depth=1,nodes=7",
            "-o",
            folder,
            "--record",
            folder / "trace.json",
        ),
    )
    return folder, printed


def test_pairs_are_reported_as_markdown_json_and_a_plot(experiment):
    folder, printed = experiment
    tree, chain = json.loads((folder / "report.json").read_text())["policies"]
    assert (tree["tokens_per_pass"], tree["acceptance_by_depth"], tree["same_output"]) == (3, [1, 1], 3)
    assert (chain["tokens_per_pass"], chain["drafted"], chain["accepted"]) == (2, 36, 36)
    assert tree["interval"][0] <= tree["ratio"] <= tree["interval"][1]
    assert {name: each["prompts"] for name, each in tree["categories"].items()} == {"a|b": 2, "all": 1}
    assert f"| {TREE} | 3.00 | 48 of 144 | 1.00 1.00 |" in (folder / "report.md").read_text()
    assert "| a\\|b |" in printed
    assert (folder / "policies.png").read_bytes().startswith(b"\x89PNG")
    shown = printed.split(f"{TREE}, pass 2\n")[1].split("\n\n")[0]
    decisions = re.findall("accepted|rejected|not reached|drawn by the target", shown)
    assert (len(decisions), decisions[:3]) == (7, ["accepted"] * 2 + ["drawn by the target"])


def test_a_trace_replays_without_the_models_and_a_false_one_does_not(experiment, tmp_path):
    folder, printed = experiment
    assert speculate("--replay", folder / "trace.json", "--show", 2) == printed
    trace = json.loads((folder / "trace.json").read_text())
    trace["pairs"][0]["rounds"][2]["emitted"][1] = 999
    for text, message in (
        (json.dumps(trace), "pass 3 of the prompt 1 does not replay"),
        ("[]", "not a speculation trace"),
    ):
        (tmp_path / "trace.json").write_text(text)
        with pytest.raises(jaxir.JaxirError, match=message):
            speculate("--replay", tmp_path / "trace.json")


def test_a_trace_of_version_1_opens(tmp_path):
    (tmp_path / "trace.json").write_text(
        '{"format": "jaxir speculation trace", "version": 1, "clock": "measured", "texts": {}, "pairs": '
        '[{"name": "1", "category": "all", "policy": "auto", "tokens": 2, "seconds": 1.0, "plain_tokens": 2, '
        '"plain_seconds": 1.5, "prefill_seconds": 0.0, "draft_prefill_seconds": 0.0, "same": true, "rounds": '
        '[{"tokens": [5, 7], "parents": [-1, 0], "chances": [1.0, 0.5], "by_grammar": false, '
        '"emitted": [7, 8]}]}]}'
    )
    assert "| auto | 2.00 | 1 of 1 | 1.00 | 1.50 | 1.50 | 1 of 1 |" in speculate(
        "--replay", tmp_path / "trace.json"
    )


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_simulation_is_seeded_and_only_the_default_avoids_a_loss(tmp_path, temperature):
    arguments = (
        "--simulate",
        "--temperature",
        temperature,
        "--policy",
        "auto",
        "--policy",
        "fixed:depth=7,nodes=7",
    )
    assert (
        speculate(*arguments, "-o", tmp_path) == speculate(*arguments) != speculate(*arguments, "--seed", 1)
    )
    auto, fixed = (
        each["categories"] for each in json.loads((tmp_path / "report.json").read_text())["policies"]
    )
    assert auto["close draft"]["ratio"] > auto["fair draft"]["ratio"] > 1
    assert auto["poor draft"]["ratio"] > 0.95 > fixed["poor draft"]["ratio"]


def test_a_drafter_is_checked(tiny_file, tmp_path):
    keys, tensors = models.llama()
    tensors["output_norm.weight"][3] = np.nan
    with pytest.raises(jaxir.JaxirError, match="logits are not finite"):
        speculate("--check", "-m", tiny_file, "--draft", models.write(tmp_path / "nan.gguf", keys, tensors))
    with pytest.raises(jaxir.JaxirError, match="malformed tree: node 0 has the parent 1"):
        speculate("--check", "-m", tiny_file, "--function", "tests.cli.test_speculate:tangled")
    assert "well formed" in speculate(
        "--check", "-m", tiny_file, "--function", "tests.cli.test_speculate:repeat_last"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one of"),
        (["--simulate", "--policy", "deep"], "draft_policy must begin"),
        (["absent.jsonl"], "cannot read absent.jsonl"),
        (["--check"], "nothing drafts"),
        (["--check", "--function", "json:absent"], "--function json:absent"),
    ],
)
def test_bad_arguments_are_named_before_a_model_is_loaded(arguments, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        speculate(*arguments)
