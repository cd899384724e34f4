"""Other people's schemas: the JSON Schema Test Suite and MaskBench."""

import gzip
import json
import statistics

import pytest

from jaxir.errors import SchemaError
from jaxir.schema import Grammar
from tests.schema.strategies import compact
from tests.support.data import shared


def maskbench():
    return [
        json.loads(line)
        for line in gzip.decompress(shared("schemas/maskbench.jsonl.gz").read_bytes()).splitlines()
    ]


def passes(case):
    """Whether the schema compiles and accepts every valid instance. It may never accept an invalid one."""
    try:
        grammar = Grammar.from_schema(case["schema"])
    except SchemaError as error:
        assert "steps to compile" not in str(error)  # noqa: PT017
        return False
    wrong = [test for test in case["tests"] if grammar.accepts(compact(test["data"])) != test["valid"]]
    assert [test for test in wrong if not test["valid"]] == [], case["schema"]
    return not wrong


def test_the_test_suite_has_no_invalid_instance_accepted():
    files = sorted(shared("schemas/json-schema-test-suite").glob("*.json"))
    results = [passes(case) for path in files for case in json.loads(path.read_bytes())]
    assert sum(results) >= 320


def test_tool_schemas():
    tools = [case for case in maskbench() if case["name"].startswith(("Glaive", "BFCL", "MCP"))]
    assert statistics.mean(map(passes, tools)) >= 0.97


@pytest.mark.slow
def test_all_of_maskbench():
    assert statistics.mean(map(passes, maskbench())) >= 0.98
