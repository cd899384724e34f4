"""Named mixes and importance matrices, beside llama-quantize's."""

import re
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir import JaxirError, JaxirWarning
from jaxir.convert import to_gguf
from jaxir.convert.quantise.mixes import MIXES, mix_named, mix_storages, roles_of
from jaxir.convert.sources import open_model
from tests.support import models
from tests.support.transformers_models import llama_cpp_checkout, llama_cpp_perplexity

DOWN = "blk.0.ffn_down.weight"


def chosen(path, mix, informed=False):
    checkpoint, plan = open_model(path)
    storages = mix_storages(mix_named(mix), checkpoint, roles_of(checkpoint, plan), informed)
    return {name: storage.name for name, storage in storages.items()}


def zeros(path, layers, width, kv_heads=2, experts=0, tied=False):
    """A llama whose weights are of no interest."""
    metadata, one = models.llama(1, width)
    metadata |= {"llama.block_count": np.uint32(layers), "llama.attention.head_count_kv": np.uint32(kv_heads)}
    shapes = {name: array.shape for name, array in one.items() if not (tied and name == "output.weight")}
    shapes |= {f"blk.0.attn_{part}.weight": (width // 4 * kv_heads, width) for part in "kv"}
    if experts:
        metadata |= {"llama.expert_count": np.uint32(experts), "llama.expert_used_count": np.uint32(2)}
        shapes["blk.0.ffn_gate_inp.weight"] = experts, width
        for part in ("gate", "up", "down"):
            shapes[f"blk.0.ffn_{part}_exps.weight"] = experts, *shapes.pop(f"blk.0.ffn_{part}.weight")
    shapes = {name.replace(".0.", f".{n}."): shape for n in range(layers) for name, shape in shapes.items()}
    return models.write(path, metadata, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()})


def write_imatrix(path, sums):
    tensors = {
        f"{name}.in_sum2": np.float32(values).reshape(-1, values.shape[-1]) for name, values in sums.items()
    }
    tensors |= {
        name.replace("in_sum2", "counts"): np.ones((len(a), 1), np.float32) for name, a in tensors.items()
    }
    keys = {"general.architecture": "", "imatrix.datasets": ["text"]}
    return models.write(path, keys | {f"imatrix.chunk_{n}": np.uint32(1) for n in ("count", "size")}, tensors)


def write_legacy_imatrix(path, sums):
    entries = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, values.size)
        + np.float32(values).tobytes()
        for name, values in sums.items()
    ]
    path.write_bytes(struct.pack("<i", len(sums)) + b"".join(entries) + struct.pack("<ii", 1, 0))
    return path


@pytest.mark.parametrize(
    ("width", "expected"),
    [(256, ["Q4_K", "Q6_K", "Q6_K"]), (64, ["Q5_0", "Q8_0", "Q8_0"]), (24, ["F16", "F16", "F16"])],
)
def test_q4_k_m_and_its_fallbacks(tmp_path, width, expected):
    types = chosen(zeros(tmp_path / "a.gguf", 8, width), "Q4_K")
    assert [types[name] for name in ("blk.1.ffn_down.weight", DOWN, "output.weight")] == expected
    assert types["output_norm.weight"] == "F32"


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [(17, 256, 4), (17, 256, 1, 0, True), (9, 256, 2, 8), (9, 256, 2, 4), (9, 96), (80, 256, 1)],
    ids=str,
)
def test_every_mix_has_the_types_of_llama_quantize(tmp_path, shape):
    source = zeros(tmp_path / "a.gguf", *shape)
    ones = {name: np.ones(t.shape[:-2] + t.shape[-1:]) for name, t in open_model(source)[0].tensors.items()}
    imatrix = ["--imatrix", write_imatrix(tmp_path / "imatrix.gguf", ones)]
    for mix in sorted(MIXES.keys() - {"mxfp4", "nvfp4", "f32", "f16", "bf16"}):
        for informed in (True, False) if mix != "q4_0" else (True,):
            command = [llama_cpp_checkout() / "build/bin/llama-quantize", "--dry-run", *imatrix * informed]
            log = subprocess.run([*command, source, mix], capture_output=True, text=True, check=True).stderr
            theirs = {n: t.upper() for n, t in re.findall(r"\] +(\S+) +- \[.*-> +[\d.]+ MiB \((\w+)\)", log)}
            ours = {name: type for name, type in chosen(source, mix, informed).items() if type != "F32"}
            assert ours == theirs, (mix, informed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:at two bits")
@pytest.mark.parametrize("mix", sorted(MIXES))
def test_llama_cpp_runs_every_mix_as_jaxir_does(tmp_path, mix):
    source = models.write_llama(tmp_path / "a.gguf", Storage.F32, width=256)
    path, text = to_gguf(source, tmp_path / "b.gguf", type=mix), tmp_path / "text.txt"
    text.write_text("Some text to score. " * 8)
    theirs = llama_cpp_perplexity("-m", path, "-f", text, "-c", 64, "-t", 1)

    llm = jaxir.load(path, precision="exact")
    windows = np.reshape(llm.tokenizer.encode(text.read_text())[:128], (2, 64))
    ours = -jaxir.apply(llm.model, windows, targets=np.roll(windows, -1, 1))[:, 32:-1].mean()
    assert ours == pytest.approx(np.log(theirs), rel=0.02)


@pytest.fixture
def source(tmp_path):
    return models.write_llama(tmp_path / "source.gguf", Storage.F32)


def test_an_importance_matrix_in_either_format_spares_the_columns_that_matter(source, tmp_path):
    sums = {DOWN: np.where(np.arange(128) % 32 == 0, 1e4, 1)}
    files = write_imatrix(tmp_path / "i.gguf", sums), write_legacy_imatrix(tmp_path / "i.dat", sums), None
    paths = [
        to_gguf(source, tmp_path / f"{n}.gguf", type="q4_0", imatrix=each) for n, each in enumerate(files)
    ]
    original, *rounded = (open_model(path)[0].tensors[DOWN].values() for path in (source, *paths))
    new, _, plain = (np.square(each - original)[:, ::32].sum() for each in rounded)
    assert new < 0.2 * plain
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_bad_importance_matrices(source, tmp_path):
    (tmp_path / "text").write_text("Some text.")
    (tmp_path / "cut").write_bytes(
        write_legacy_imatrix(tmp_path / "cut", {DOWN: np.ones(128)}).read_bytes()[:99]
    )
    for imatrix, message in [
        (tmp_path / "absent", "cannot read .*absent"),
        (tmp_path / "text", "not an importance matrix.*--calibrate"),
        (tmp_path / "cut", "cut short"),
        (source, "not an importance matrix"),
        (write_imatrix(tmp_path / "a", {"other": np.ones(128)}), "none of this one's tensors"),
        (write_imatrix(tmp_path / "b", {DOWN: np.ones(64)}), f"64 values for {DOWN}, which needs 128"),
        (write_imatrix(tmp_path / "c", {DOWN: np.full(128, np.nan)}), "is damaged"),
    ]:
        with pytest.raises(JaxirError, match=message):
            to_gguf(source, tmp_path / "out.gguf", type="q4_0", imatrix=imatrix)
    assert not (tmp_path / "out.gguf").exists()


def test_a_quantised_source_is_named(tiny_file, tmp_path):
    with pytest.warns(JaxirWarning, match=r"already quantised \(.* is Q8_0\)"):
        path = to_gguf(tiny_file, tmp_path / "a.gguf", type="q4_0")
    assert gguf.GGUFReader(path).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    for keywords in ({"size": "1MB"}, {"type": "q4_0", "calibrate": ["text"]}):
        with pytest.raises(JaxirError, match="already quantised"):
            to_gguf(tiny_file, tmp_path / "b.gguf", **keywords)
