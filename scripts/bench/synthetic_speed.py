"""Time hybrids and mixtures of experts against llama.cpp, on random weights. Use an otherwise idle machine.

Each model has its published width and Q4_K_M's mix of types. It keeps some of its experts, some of its
layers, and as much of its vocabulary, so that the head takes its usual part of the time.

python scripts/bench/synthetic_speed.py --llama-bench llama.cpp/build/bin/llama-bench [Qwen3.5-4B ...]
"""

import argparse
import math
import os
import shlex
import shutil
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from compare_llama_cpp import Peer, Sizes, measure
from gguf import GGMLQuantizationType as Storage

from jaxir import host
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.gguf_writer import write_gguf

RNG = np.random.default_rng(0)
KEY_HEADS, STATE, PERIOD, TOP_K = 16, 128, 4, 8
# The offset of a block's scale, its values' spread at a scale of 1, and any second scale that centres them.
BLOCKS = {Storage.Q4_K: (0, 260, [7.5]), Storage.Q5_K: (0, 530, [15.5]), Storage.Q6_K: (208, 1370, [])}


class Shape(NamedTuple):
    architecture: str
    layers: int
    vocab: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    delta_heads: int = 0
    experts: int = 0


MODELS = {
    "Qwen3.5-0.8B": Shape("qwen35", 24, 248320, 1024, 3584, 8, 2, 256, delta_heads=16),
    "Qwen3.5-4B": Shape("qwen35", 8, 248320 // 4, 2560, 9216, 16, 4, 256, delta_heads=32),
    "Qwen3-30B-A3B": Shape("qwen3moe", 6, 151936 // 8, 2048, 768, 32, 4, 128, experts=64),
    "Qwen3.5-35B-A3B": Shape("qwen35moe", 8, 248320 // 5, 2048, 512, 16, 2, 256, delta_heads=32, experts=64),
}


def quantised(storage: Storage, *shape: int) -> Tensor:
    """Random codes, scaled so that a product keeps the size of its input."""
    (values, size), (at, spread, minimum) = gguf.GGML_QUANT_SIZES[storage], BLOCKS[storage]
    scales = (np.array([1, *minimum]) / spread / shape[-1] ** 0.5).astype(np.float16).view(np.uint8)

    def read() -> np.ndarray:
        count = math.prod(shape) // values
        blocks = RNG.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)
        blocks[:, at : at + len(scales)] = scales
        return blocks.reshape(*shape[:-1], -1)

    return Tensor(shape, storage, read)


def floats(*shape: int) -> Tensor:
    return Tensor.of(RNG.normal(size=shape) / shape[-1] ** 0.5)


def ones(size: int) -> Tensor:
    return Tensor.of(np.ones(size))


def layer(m: Shape, i: int) -> dict[str, Tensor]:
    edge = m.layers // 8
    finer = Storage.Q6_K if i < edge or i >= 7 * m.layers // 8 or (i - edge) % 3 == 2 else Storage.Q4_K
    tensors = {
        "attn_norm": ones(m.width),
        "post_attention_norm" if m.delta_heads else "ffn_norm": ones(m.width),
    }
    if m.delta_heads and (i + 1) % PERIOD:
        values = m.delta_heads * STATE
        channels = 2 * KEY_HEADS * STATE + values
        tensors |= {
            "attn_qkv": quantised(finer, channels, m.width),
            "attn_gate": quantised(Storage.Q4_K, values, m.width),
            **{f"ssm_{name}": quantised(Storage.Q4_K, m.delta_heads, m.width) for name in ("alpha", "beta")},
            "ssm_conv1d": floats(channels, 4),
            "ssm_norm": ones(STATE),
            "ssm_out": quantised(Storage.Q4_K, m.width, values),
        }
        others = {"ssm_a": Tensor.of(-RNG.random(m.delta_heads)), "ssm_dt.bias": floats(m.delta_heads)}
    else:
        others, queries, cached = {}, m.heads * m.head_dim, m.kv_heads * m.head_dim
        tensors |= {
            "attn_q": quantised(Storage.Q4_K, queries * (2 if m.delta_heads else 1), m.width),
            "attn_k": quantised(Storage.Q4_K, cached, m.width),
            "attn_v": quantised(finer, cached, m.width),
            **{f"attn_{name}_norm": ones(m.head_dim) for name in "qk"},
            "attn_output": quantised(Storage.Q4_K, m.width, queries),
        }
    gated: dict[str, tuple[int, ...]] = {"_exps": (m.experts,)} if m.experts else {"": ()}
    if m.experts:
        tensors["ffn_gate_inp"] = floats(m.experts, m.width)
    if m.experts and m.delta_heads:
        tensors["ffn_gate_inp_shexp"], gated["_shexp"] = floats(m.width), ()
    for suffix, count in gated.items():
        tensors |= {
            f"ffn_{x}{suffix}": quantised(Storage.Q4_K, *count, m.inner, m.width) for x in ("gate", "up")
        }
        tensors[f"ffn_down{suffix}"] = quantised(finer, *count, m.width, m.inner)
    named = {f"{name}.weight": tensor for name, tensor in tensors.items()} | others
    return {f"blk.{i}.{name}": tensor for name, tensor in named.items()}


def metadata(m: Shape) -> dict[str, Any]:
    counts = {
        "block_count": m.layers,
        "vocab_size": m.vocab,
        "context_length": 4096,
        "embedding_length": m.width,
        "feed_forward_length": m.inner,
        "attention.head_count": m.heads,
        "attention.head_count_kv": m.kv_heads,
        "attention.key_length": m.head_dim,
        "attention.value_length": m.head_dim,
    }
    keys: dict[str, Any] = {"attention.layer_norm_rms_epsilon": np.float32(1e-6)}
    if m.experts:
        counts |= {
            "expert_count": m.experts,
            "expert_used_count": TOP_K,
            "expert_feed_forward_length": m.inner,
        }
    if m.delta_heads:
        ssm = {"conv_kernel": 4, "state_size": STATE, "group_count": KEY_HEADS}
        ssm |= {"time_step_rank": m.delta_heads, "inner_size": m.delta_heads * STATE}
        counts |= {f"ssm.{key}": value for key, value in ssm.items()} | {"rope.dimension_count": 64}
        keys["rope.dimension_sections"] = np.array([11, 11, 10, 0], np.int32)
    keys |= {key: np.uint32(value) for key, value in counts.items()}
    general = {"general.architecture": m.architecture, "tokenizer.ggml.model": "none"}
    return general | {f"{m.architecture}.{key}": value for key, value in keys.items()}


def write(path: Path, m: Shape) -> None:
    tensors = {
        "token_embd.weight": quantised(Storage.Q6_K, m.vocab, m.width),
        "output_norm.weight": ones(m.width),
    }
    for i in range(m.layers):
        tensors |= layer(m, i)
    write_gguf(path, metadata(m), tensors)


def compare(name: str, path: Path, given: argparse.Namespace) -> None:
    binary, *flags = shlex.split(given.llama_bench)
    peer = Peer("llama.cpp", [str(Path(shutil.which(binary) or binary).absolute()), *flags])
    sizes = Sizes(given.threads, given.prefill, given.decode, batch=0, held=0)
    rates = measure(path, [peer], [sizes] * given.rounds)
    for work, engines in rates.items():
        ours = np.array(engines["jaxir"])
        theirs = np.array(rates["decode" if work == "stream" else work][peer.name])
        ratios = ours / theirs
        print(
            f"| {name} | {work} | {statistics.median(ours):.1f} | {statistics.median(theirs):.1f} "
            f"| {statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--llama-bench", required=True, help="the binary, with any flags of its own")
    parser.add_argument("--threads", type=int, default=host.thread_count())
    parser.add_argument("--prefill", type=int, default=64)
    parser.add_argument("--decode", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}; these are: {', '.join(MODELS)}")
    warnings.filterwarnings("ignore", "results have no text")
    os.environ["JAXIR_NUM_THREADS"] = str(given.threads)

    print(f"{given.threads} threads. Median tokens/s, {given.rounds} rounds:\n")
    print("| Model | Work | jaxir | llama.cpp | Ratio (range) |\n|---|---|---|---|---|")
    for name in given.models:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / f"{name}.gguf", MODELS[name])
            compare(name, path, given)


if __name__ == "__main__":
    main()
