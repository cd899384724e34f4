"""Independent references for the architectures: transformers' models, and llama.cpp's converter."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.data import reference

MASK_BUFFERS = (".attn.bias", ".attn.masked_bias")


def llama_cpp_checkout():
    if not (checkout := os.environ.get("LLAMA_CPP")):
        pytest.skip("needs llama.cpp's converter: set LLAMA_CPP to a checkout")
    return Path(checkout)


def llama_cpp_convert(folder, out, outtype="f32"):
    """Write `out` with llama.cpp's unmodified converter, and return its path."""
    script = llama_cpp_checkout() / "convert_hf_to_gguf.py"
    reference("transformers")
    with tempfile.TemporaryDirectory() as staged:
        _stage(Path(folder), Path(staged))
        command = [sys.executable, script, staged, "--outfile", out, "--outtype", outtype]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return Path(out)


def _stage(folder, staged):
    """The same weights and tokenizer, in a form that the converter accepts."""
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text())
    (staged / "config.json").write_text(json.dumps(_as_the_converter_expects(config)))
    for path in folder.iterdir():
        if path.suffix == ".safetensors" and config["model_type"] == "gpt2":
            weights = {name: w for name, w in load_file(path).items() if not name.endswith(MASK_BUFFERS)}
            save_file(weights, staged / path.name)
        elif path.name != "config.json":
            (staged / path.name).symlink_to(path.resolve())


def _as_the_converter_expects(config):
    """It reads some settings under names that transformers no longer keeps."""
    if config["model_type"] == "gpt2":
        return {"n_ctx": config["n_positions"], **config}
    if config["model_type"] == "gpt_neox":
        share = config.get("rotary_pct") or config["rope_parameters"]["partial_rotary_factor"]
        # Without a model_type it reads the file itself, and not through transformers, which drops rotary_pct.
        return {name: value for name, value in config.items() if name != "model_type"} | {"rotary_pct": share}
    if config["model_type"] == "deepseek_v3":
        return {"scoring_func": "sigmoid", **config}
    return config
