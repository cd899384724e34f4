"""Looks at where arrays lie, and at what a partitioned program moves."""

import math
import re
from collections import Counter

import jax
import numpy as np
from gguf import GGMLQuantizationType as Storage

from tests.support import models

_COLLECTIVE = re.compile(r" = (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\b")


def write_divisible(path, experts=0, in_q6_k="ffn_down", seed=0):
    """A llama of mixed formats, all of whose matrices split four ways. `ffn_down` splits only two ways
    in Q6_K, unless it has experts."""
    metadata, tensors = models.llama(width=256, seed=seed)
    rng = np.random.default_rng(1)
    metadata["llama.attention.head_count"] = np.uint32(8)
    metadata["llama.attention.head_count_kv"] = np.uint32(4)
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = np.concatenate([tensors[name], tensors[name][:2]])
    metadata["tokenizer.ggml.tokens"] += ["[PAD262]", "[PAD263]"]
    metadata["tokenizer.ggml.token_type"] += [5, 5]
    if experts:
        metadata |= {"llama.expert_count": np.uint32(experts), "llama.expert_used_count": np.uint32(2)}
        for layer in range(2):
            tensors[f"blk.{layer}.ffn_gate_inp.weight"] = np.float32(rng.normal(size=(experts, 256)) / 8)
            for role in ("gate", "up", "down"):
                dense = tensors.pop(f"blk.{layer}.ffn_{role}.weight")
                tensors[f"blk.{layer}.ffn_{role}_exps.weight"] = np.stack(
                    [rng.permutation(dense) for _ in range(experts)]
                )
    storages = {
        name: Storage.Q4_0 if "blk.0" in name else Storage.Q8_0 for name, a in tensors.items() if a.ndim > 1
    }
    name = f"blk.1.{in_q6_k}{'_exps' * bool(experts)}.weight"
    *rows, columns = tensors[name].shape
    blocks = models.random_blocks(rng, Storage.Q6_K, math.prod(rows), columns)
    tensors[name] = blocks.reshape(*rows, -1)
    blocks.reshape(-1, 210)[:, 208:] = np.array([1e-4], np.float16).view(np.uint8)
    return models.write(path, metadata, tensors, storages | {name: Storage.Q6_K})


def bytes_by_device(tree):
    sizes = Counter()
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            sizes[shard.device.id] += shard.data.nbytes
    return list(sizes.values())


def collectives(compiled):
    """Each array that passes between devices: the op, the element type and the number of elements."""
    return [
        (op, dtype, math.prod(map(int, re.findall(r"\d+", shape))))
        for results, op in _COLLECTIVE.findall(compiled.as_text())
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    ]


def products(text, op):
    """The shapes of the matrix products that one device computes for a document's op."""
    shapes = re.findall(rf'= f32\[([\d,]+)\]\S* dot\(.*op_name="[^"]*/{op}/', text)
    return {tuple(map(int, shape.split(","))) for shape in shapes}
