"""Independent references for the architectures: transformers' models, and llama.cpp's converter."""

import atexit
import copy
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.data import reference

MASK_BUFFERS = (".attn.bias", ".attn.masked_bias")
IDS = np.random.default_rng(0).integers(0, 96, 24).tolist()
SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_ENCODER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN_ENCODER = _ENCODER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 32,
    "deepstack_visual_indexes": [0],
}
ENCODERS = {
    "mistral3": _ENCODER | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_vl": _QWEN_ENCODER,
    "qwen3_vl_moe": _QWEN_ENCODER,
}


def build_model(model_type, settings):
    """Of a multimodal model, the settings are the text model's, whose type may be given as `text_type`."""
    transformers, settings = reference("transformers"), copy.deepcopy(settings)
    loader = transformers.AutoModelForCausalLM
    if model_type in ENCODERS:
        loader = transformers.AutoModelForImageTextToText
        text = {"model_type": settings.pop("text_type", f"{model_type}_text")}
        outer = {name: settings.pop(name) for name in ["tie_word_embeddings"] if name in settings}
        settings = outer | {"text_config": text | settings, "vision_config": dict(ENCODERS[model_type])}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return loader.from_config(config, attn_implementation="eager")


def tiny_model(model_type, **settings):
    """A seeded random model in which every weight matters. A setting of `...` drops one of `SIZES`."""
    torch = reference("torch")
    model = build_model(
        model_type, {name: value for name, value in (SIZES | settings).items() if value is not ...}
    )
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if "e_score_correction" in name:
            weight.copy_(0.2 * noise.abs())  # transformers' group limit holds only for positive scores
        elif weight.ndim > 1:
            weight.copy_(1.5 * noise / weight.shape[-1] ** 0.5)
        else:
            weight.copy_(0.3 * noise + (0 if name.endswith("bias") or "gemma" in model_type else 1))
    return model.eval()


def reference_logits(model, ids=IDS):
    torch = reference("torch")
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def llama_cpp_checkout():
    if not (checkout := os.environ.get("LLAMA_CPP")):
        pytest.skip("needs llama.cpp's converter: set LLAMA_CPP to a checkout")
    return Path(checkout)


def llama_cpp(tool, *arguments):
    command = [llama_cpp_checkout() / "build" / "bin" / tool, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def llama_cpp_perplexity(*arguments):
    """On a busy machine it may exit before its logger has printed the last lines."""
    for _ in range(10):
        if found := re.search(r"PPL = ([\d.]+)", output := llama_cpp("llama-perplexity", *arguments)):
            return float(found[1])
    pytest.fail(output)


def llama_cpp_convert(folder, out, outtype="f32", options=()):
    """Write `out` with llama.cpp's unmodified converter, and return its path."""
    converter = _converter(llama_cpp_checkout() / "convert_hf_to_gguf.py")
    with tempfile.TemporaryDirectory() as staged, tempfile.NamedTemporaryFile("r") as log:
        _stage(Path(folder), Path(staged))
        arguments = [staged, "--outfile", str(Path(out).absolute()), "--outtype", outtype, *options]
        print(json.dumps([arguments, log.name]), file=converter.stdin, flush=True)
        assert converter.stdout.readline() == "0\n", log.read()[-3000:]
    return Path(out)


@functools.cache
def _converter(script):
    """One process serves all of a run's conversions."""
    reference("transformers")
    command = [sys.executable, Path(__file__).with_name("run_converter.py"), script]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def _stage(folder, staged):
    """The same weights and tokenizer, in a form that the converter accepts."""
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text())
    (staged / "config.json").write_text(json.dumps(_as_the_converter_expects(config)))
    for path in folder.iterdir():
        if path.suffix == ".safetensors" and config["model_type"] == "gpt2":
            weights = {name: w for name, w in load_file(path).items() if not name.endswith(MASK_BUFFERS)}
            save_file(weights, staged / path.name)
        elif path.suffix == ".safetensors" and config["model_type"] == "qwen3_vl_moe":
            save_file(with_experts_as_published(load_file(path)), staged / path.name)
        elif path.name != "config.json":
            (staged / path.name).symlink_to(path.resolve())


def with_experts_as_published(weights):
    """Qwen3-VL's are transposed on the hub, though not where transformers saves them."""
    return {name: w.transpose(1, 2).contiguous() if ".experts." in name else w for name, w in weights.items()}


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
