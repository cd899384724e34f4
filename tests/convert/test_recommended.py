import json

import gguf
import numpy as np
import pytest

from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.recommended import sampling_keys, with_recommended

QWEN = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
KEYWORDS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}


def test_the_keys_are_those_that_llama_cpps_converter_writes(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(QWEN))
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    gguf.Metadata.load(model_path=tmp_path, model_name="a").set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    theirs = read_gguf(tmp_path / "a.gguf").metadata
    assert {key: repr(value) for key, value in sampling_keys(QWEN).items()} == {
        key: repr(value) for key, value in theirs.items() if key.startswith("general.sampling.")
    }
    assert with_recommended(theirs, {}) == KEYWORDS


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {"seed": 1}, {"seed": 1}),
        (QWEN, {"top_k": 0, "temperature": 1}, KEYWORDS | {"top_k": 0, "temperature": 1}),
        (QWEN | {"repetition_penalty": 1.1}, {"temperature": 0}, {"temperature": 0}),
        ({"do_sample": False, "temperature": 0.7}, {}, {"temperature": 0}),
        ({"do_sample": True, "repetition_penalty": 1.1}, {}, {"temperature": 1, "repeat_penalty": 1.1}),
        ({"top_p": 0.9}, {}, {"temperature": 1, "top_p": 0.9}),
        ({"penalty_last_n": -1}, {}, {"repeat_window": 2**31 - 1}),
        ({"temperature": "hot", "top_k": -1, "top_p": 10**400, "min_p": True}, {}, {}),
    ],
)
def test_what_is_recommended_fills_the_gaps(config, given, expected):
    assert with_recommended(sampling_keys(config), given) == expected


def test_a_damaged_recommendation_is_passed_over():
    damaged = {"temp": np.float32("nan"), "top_k": np.float32(2.5), "top_p": np.ones(2), "min_p": "0"}
    assert with_recommended({f"general.sampling.{key}": value for key, value in damaged.items()}, {}) == {}
