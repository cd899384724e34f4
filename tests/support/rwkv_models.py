"""A tiny seeded RWKV-7: its logits from its authors' package, and its weights as they are published."""

import importlib
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.data import reference

WIDTH, HEAD, LAYERS, INNER = 48, 16, 3, 80
RANKS = {"w": 8, "a": 12, "v": 4, "g": 16}


def tiny_weights(vocab=96):
    """Under the authors' names."""
    torch = reference("torch")
    norms = ["blocks.0.ln0", "ln_out"]
    shapes = {"emb.weight": (vocab, WIDTH), "head.weight": (vocab, WIDTH)}
    for i in range(LAYERS):
        att, ffn = f"blocks.{i}.att.", f"blocks.{i}.ffn."
        norms += [f"blocks.{i}.ln1", f"blocks.{i}.ln2", att + "ln_x"]
        vectors = [*(f"x_{letter}" for letter in "rwkvag"), "w0", "a0", "v0", "k_k", "k_a"]
        shapes |= {att + name: (1, 1, WIDTH) for name in vectors} | {att + "r_k": (WIDTH // HEAD, HEAD)}
        shapes |= {f"{att}{name}.weight": (WIDTH, WIDTH) for name in ("receptance", "key", "value", "output")}
        for letter, rank in RANKS.items():
            shapes |= {f"{att}{letter}1": (WIDTH, rank), f"{att}{letter}2": (rank, WIDTH)}
        shapes |= {ffn + "key.weight": (INNER, WIDTH), ffn + "value.weight": (WIDTH, INNER)}
        shapes[ffn + "x_k"] = (1, 1, WIDTH)
    shapes |= {f"{norm}.{part}": (WIDTH,) for norm in norms for part in ("weight", "bias")}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: w / WIDTH**0.5 if w.ndim == 2 else 0.5 + 0.3 * w for name, w in weights.items()}


def rwkv_logits(weights, ids):
    with (
        mock.patch.dict(os.environ, RWKV_V7_ON="1", RWKV_JIT_ON="0"),
        tempfile.TemporaryDirectory() as folder,
    ):
        reference("torch").save(weights, f"{folder}/tiny.pth")
        reference("rwkv")
        model = importlib.import_module("rwkv.model")
        return model.RWKV(f"{folder}/tiny", "cpu fp32").forward(ids, None, full_output=True)[0].numpy()


def as_fla(weights, fused=False):
    """As flash-linear-attention stores them. Its older files hold the six blends as one tensor."""
    torch, stored = reference("torch"), {}
    renames = {
        r"^emb\.": "embeddings.",
        "^ln_out": "norm",
        "^blocks": "layers",
        "ln0": "pre_norm",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        "ln_x": "g_norm",
        r"att\.([rkvo])(eceptance|ey|alue|utput)": r"att.\1_proj",
        r"([wav])0$": r"\1_lora.lora.2.bias",
        r"([wavg])1$": r"\1_lora.lora.0.weight",
        r"([wavg])2$": r"\1_lora.lora.2.weight",
        r"\.att\.": ".attn.",
    }
    for name, weight in weights.items():
        new = name
        for pattern, replacement in renames.items():
            new = re.sub(pattern, replacement, new)
        value = weight.T if name[-1] in "12" else weight if ".att.x_" in name else weight.squeeze()
        if not name.startswith(("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")):
            stored["lm_head.weight" if name == "head.weight" else f"model.{new}"] = value
    for i in range(LAYERS if fused else 0):
        prefix = f"model.layers.{i}.attn.x_"
        stored[prefix + "x"] = torch.stack([stored.pop(prefix + letter).squeeze() for letter in "rwkvag"])
    return stored


def save_rwkv(folder, stored):
    from safetensors.torch import save_file

    config = {
        "model_type": "rwkv7",
        "architectures": ["RWKV7ForCausalLM"],
        "attn": None,
        "hidden_size": WIDTH,
        "head_dim": HEAD,
        "num_hidden_layers": LAYERS,
        "intermediate_size": INNER,
        "norm_eps": 1e-5,
        "vocab_size": max(len(weight) for weight in stored.values()),
        "tie_word_embeddings": False,
    }
    config |= {
        f"{name}_low_rank_dim": RANKS[letter]
        for name, letter in zip(("decay", "a", "v", "gate"), "wavg", strict=True)
    }
    Path(folder).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: weight.contiguous() for name, weight in stored.items()}, folder / "model.safetensors")
    return folder
