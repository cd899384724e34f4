"""Small models for tests, written by gguf-py and not by the converter under test."""

import json
from contextlib import contextmanager
from unittest import mock

import gguf
import numpy as np
import pytest
import safetensors.numpy
from gguf import GGMLQuantizationType as Storage
from tokenizers.pre_tokenizers import ByteLevel

from jaxir.ops import native
from tests.reference import weights as reference_weights

END, START, TURN_END, PADDING = 256, 257, 258, 259
VOCAB, CTX = 262, 320
POISON = ord("~")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(path, metadata, tensors, storages=None, **options):
    """`storages` maps a tensor's name to its type. A tensor of bytes is taken to be quantised already."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture":
            writer.add_key_value(key, *_typed(value))
    for name, array in tensors.items():
        storage = (storages or {}).get(name, Storage.F32)
        data = array if array.dtype == np.uint8 else gguf.quantize(array, storage)
        writer.add_tensor(name, data, raw_dtype=storage)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _typed(value):
    if isinstance(value, np.generic):
        return value.item(), gguf.GGUFValueType[value.dtype.name.upper()]
    return value, gguf.GGUFValueType.get_type(value)


def byte_vocabulary():
    """Token n is the byte n. Three control tokens and three rows of padding follow."""
    visible = [n for n in range(256) if chr(n) in ByteLevel.alphabet()]
    hidden = iter(range(256, 512))
    tokens = [chr(n if n in visible else next(hidden)) for n in range(256)]
    tokens += ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "[PAD259]", "[PAD260]", "[PAD261]"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3 + [5] * 3,
        "tokenizer.ggml.merges": ["a b"],  # there must be one; this never applies, as "ab" is no token
        "tokenizer.ggml.bos_token_id": np.uint32(END),
        "tokenizer.ggml.eos_token_id": np.uint32(END),
        "tokenizer.chat_template": CHATML,
    }


def llama(layers=2, width=64, seed=0):
    """The metadata and tensors of a llama with 4 heads, 2 of them for keys and values."""
    rng = np.random.default_rng(seed)
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": np.uint32(layers),
        "llama.context_length": np.uint32(CTX),
        "llama.embedding_length": np.uint32(width),
        "llama.feed_forward_length": np.uint32(2 * width),
        "llama.attention.head_count": np.uint32(4),
        "llama.attention.head_count_kv": np.uint32(2),
        "llama.attention.layer_norm_rms_epsilon": np.float32(1e-5),
        **byte_vocabulary(),
    }
    block = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (width // 2, width),
        "attn_v": (width // 2, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (2 * width, width),
        "ffn_up": (2 * width, width),
        "ffn_down": (width, 2 * width),
    }
    shapes = {
        "token_embd": (VOCAB, width),
        **{f"blk.{i}.{k}": s for i in range(layers) for k, s in block.items()},
    }
    shapes |= {"output_norm": (width,), "output": (VOCAB, width)}
    draws = {name: rng.normal(size=shape) * 2 / shape[-1] ** 0.5 for name, shape in shapes.items()}
    return metadata, {f"{name}.weight": np.float32(a + (a.ndim == 1)) for name, a in draws.items()}


def write_llama(path, storage=Storage.Q8_0, metadata=None, **sizes):
    keys, tensors = llama(**sizes)
    storages = {name: storage for name, array in tensors.items() if array.ndim == 2}
    return write(path, keys | (metadata or {}), tensors, storages)


def write_poisoned(path, token=POISON):
    """The llama of `write_llama`, but for a NaN in one token's embedding."""
    keys, tensors = llama()
    storages = {name: Storage.Q8_0 for name, array in tensors.items() if array.ndim == 2}
    embedding = gguf.quantize(tensors["token_embd.weight"], Storage.Q8_0)
    embedding[token, :2] = np.float16([np.nan]).view(np.uint8)  # the first block's scale
    return write(path, keys, tensors | {"token_embd.weight": embedding}, storages)


@contextmanager
def damaged(folder):
    """The tensors of a folder's one safetensors file, which is then written again."""
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
    yield tensors
    safetensors.numpy.save_file(tensors, path)


def write_document(path, document, seed=0, metadata=None, weights=None):
    """A file with this document embedded and, by default, random weights, which it also returns."""
    weights = weights or reference_weights.random_weights(document, seed)
    keys = {"paperkiln.ir": json.dumps(document), "paperkiln.ir_version": np.uint32(document["ir_version"])}
    write(path, reference_weights.metadata(document) | (metadata or {}) | keys, weights)
    return weights


@contextmanager
def plain_xla():
    """What is loaded meanwhile runs as on an accelerator, or on a machine without a compiler."""
    with mock.patch.object(native, "available", return_value=False):
        yield


def random_blocks(rng, storage, rows, columns):
    """Stored bytes with every bit at random, except that the f16 fields are small finite numbers."""
    if storage.name in ("F32", "F16", "BF16"):
        return gguf.quantize(rng.normal(size=(rows, columns)).astype(np.float32), storage).view(np.uint8)
    block, size = gguf.GGML_QUANT_SIZES[storage]
    blocks = rng.integers(256, size=(rows * columns // block, size), dtype=np.uint8)
    if storage.name == "MXFP4":
        blocks[:, 0] = rng.integers(112, 122, len(blocks))
    if storage.name == "NVFP4":
        blocks[:, :4] &= 0x0F
    if storage.name == "TQ1_0":  # not every byte is one that ggml writes
        blocks = gguf.quantize(np.float32(rng.integers(-1, 2, (len(blocks), block))), storage)
    if storage.name == "IQ1_M":  # whose f16 lies in the top nibbles of four words
        blocks[:, 55] &= 0x8F
    halves = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}
    halves |= {name: [] for name in ("MXFP4", "NVFP4", "IQ1_M")}
    halves |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
    for at in halves.get(storage.name, [0]):
        scales = rng.normal(size=(len(blocks), 1)) * rng.choice([1e-6, 1e-3], (len(blocks), 1), p=[0.2, 0.8])
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)  # the small ones are subnormal
    return blocks.reshape(rows, -1)


def assert_close(got, expected, tolerance=1e-5):
    """The IR's measure: relative to the largest expected value, or to 1."""
    expected = np.asarray(expected)
    assert np.shape(got) == expected.shape
    np.testing.assert_allclose(
        got, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1), equal_nan=False
    )


def quick_and_slow(cases, quick):
    """Parameters of which only the first few run in the quick tests, since each compiles new programs."""
    values = (case if type(case) is tuple else (case,) for case in cases)
    return [pytest.param(*each, marks=() if n < quick else pytest.mark.slow) for n, each in enumerate(values)]
