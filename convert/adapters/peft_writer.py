"""Writes an adapter as the folder that PEFT loads onto the family's text model in transformers 5."""

import json
import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.numpy

from jaxir.convert.adapters.peft_names import PREFIX, cut_matrices, module_name, reordered
from jaxir.convert.adapters.terms import Base, Term, Terms
from jaxir.convert.hf_reader import ADAPTER, ADAPTER_WEIGHTS, INDEX, WEIGHTS
from jaxir.convert.orbax_reader import MANIFEST
from jaxir.errors import JaxirError
from jaxir.files import replacing

_LAYOUT = "0.19.0"  # the first PEFT to store experts as this does
_PARAMETER = re.compile(r"(.*)\.(weight|(?<=\.experts\.)gate_up_proj|(?<=\.experts\.)down_proj)")


def check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise JaxirError(f"cannot write the folder {folder}: it is a file; a GGUF file's name ends in .gguf")
    if any((folder / name).exists() for name in ("config.json", WEIGHTS, INDEX, MANIFEST)):
        raise JaxirError(f"cannot write {folder}: it holds a model; give the adapter a folder of its own")


def write_terms(terms: Terms, base: Base, folder: Path) -> None:
    targets, tensors = targets_of(terms, base, folder), dict[str, np.ndarray]()
    looked_up = {name for stack in base.plan.tables for name in base.plan.stacks[stack].tensors}
    tables = {module_name(name, base, folder) for name in looked_up & terms.keys()}
    for target, (a, b, _) in targets.items():
        stem = PREFIX + _wrapper(target, targets)
        if target in tables:
            tensors |= {f"{stem}.lora_embedding_A": b[0], f"{stem}.lora_embedding_B": a[0].T}
        else:
            tensors[f"{stem}.lora_A.weight"] = a.reshape(-1, a.shape[2])
            tensors[f"{stem}.lora_B.weight"] = b.T.reshape(b.shape[2], -1)
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    config = json.dumps(_config(targets, transposed=base.architecture == "gpt2"), indent=2)
    _write(folder, config.encode(), safetensors.numpy.save(tensors, {"format": "pt"}))


def targets_of(terms: Terms, base: Base, folder: Path) -> Terms:
    """The terms under transformers' names, and in its order."""
    fused = _fused(terms, base).items()
    return {module_name(name, base, folder): reordered(name, term, base, back=True) for name, term in fused}


def _fused(terms: Terms, base: Base) -> Terms:
    """With one term for each pair of matrices that transformers keeps as one."""
    fused, cuts = {}, cut_matrices(base)
    wholes = {part: whole for whole, parts in cuts.items() for part in parts}
    for name, term in terms.items():
        if name in wholes:
            fused[wholes[name]] = _joined(terms, cuts[wholes[name]])
        elif part := re.fullmatch(r"(blk\.\d+\.ffn_)(?:gate|up)(_exps\.weight)", name):
            gate, up, both = (each.join(part.groups()) for each in ("gate", "up", "gate_up"))
            rows = np.arange(2 * term.matrix[1])
            halves = rows.reshape(-1, 2).T if base.architecture == "gpt-oss" else rows.reshape(2, -1)
            fused[both] = _joined(terms, {gate: halves[0], up: halves[1]})
        elif part := re.fullmatch(r"(blk\.\d+\.attn_)[kv](_b\.weight)", name):
            keys, values, both = (each.join(part.groups()) for each in ("k", "v", "kv"))
            fused[both] = _keys_and_values(terms, base, keys, values)
        else:
            fused[name] = term
    return fused


def _joined(terms: Terms, rows: dict[str, np.ndarray]) -> Term:
    """For the matrix in which two have these rows. If their first factors differ, each has its own ranks."""
    given = [(terms[name], at) for name, at in rows.items() if name in terms]
    first, last = given[0][0], given[-1][0]
    a = first.a if np.array_equal(first.a, last.a) else np.concatenate([first.a, last.a], 1)
    b = np.zeros((*a.shape[:2], sum(map(len, rows.values()))), np.float32)
    for second, (term, at) in enumerate(given):
        ranks = slice(-term.rank, None) if second else slice(term.rank)
        b[:, ranks, at] = term.rescaled(first.scale).b
    return Term(a, b, first.scale)


def _keys_and_values(terms: Terms, base: Base, *names: str) -> Term:
    """Each head has factors of its own, so together they have the latent's full rank."""
    keys, values = (
        terms[n].product() if n in terms else np.zeros(base.matrices[n], np.float32) for n in names
    )
    whole = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, latent := keys.shape[1])
    return Term(np.eye(latent, dtype=np.float32)[None], whole.T[None])


def _wrapper(target: str, targets: Terms) -> str:
    """The module that holds a target's factors. PEFT nests the wrappers of a module's two parameters."""
    if not (parameter := _PARAMETER.fullmatch(target)):
        return target
    is_inner = parameter[2] == "gate_up_proj" and f"{parameter[1]}.down_proj" in targets
    return parameter[1] + ".base_layer" * is_inner


def _config(targets: Terms, transposed: bool) -> dict[str, Any]:
    sizes = {name: (term.rank, term.scale * term.rank) for name, term in targets.items()}
    ((rank, alpha), _), *_ = Counter(sizes.values()).most_common()
    config = {
        "peft_type": "LORA",
        "peft_version": _LAYOUT,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {re.escape(name): own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {re.escape(name): own for name, (_, own) in sizes.items() if own != alpha},
        "target_modules": [name for name in targets if not _PARAMETER.fullmatch(name)],
        "fan_in_fan_out": transposed,
    }
    parameters = list(filter(_PARAMETER.fullmatch, targets))
    return config | ({"target_parameters": parameters} if parameters else {})


def _write(folder: Path, config: bytes, weights: bytes) -> None:
    """A new folder appears whole. In an old one, weights never stand beside the settings of others."""
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(".part", f".{folder.name}.", folder.parent) as scratch:
                Path(scratch, "new").mkdir()
                _write(Path(scratch, "new"), config, weights)
                Path(scratch, "new").replace(folder)
        except OSError as error:
            raise JaxirError(f"cannot write {folder}: {error.strerror or error}") from None
        return
    with replacing(settings := folder / ADAPTER) as new_settings:
        new_settings.write_bytes(config)
        with replacing(folder / ADAPTER_WEIGHTS) as new_weights:
            new_weights.write_bytes(weights)
            if settings.exists() and settings.read_bytes() != config:
                settings.unlink()
