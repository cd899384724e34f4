"""Reads adapter_config.json: the scale of each module, and the settings that plain LoRA cannot honour."""

import re
from pathlib import Path

from jaxir.convert.architectures.config import Config
from jaxir.convert.hf_reader import ADAPTER
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError

_NOT_APPLIED = (
    *("modules_to_save", "trainable_token_indices", "layer_replication", "lora_bias"),
    *("alora_invocation_tokens", "invocation_string", "arrow_config", "kasa_config", "monteclora_config"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica")  # PiSSA and others subtract from it


def read_peft_config(folder: Path) -> Config:
    config = Config(Path(ADAPTER), read_json(folder / ADAPTER))
    config.require("peft_type", "LORA")
    config.require("task_type", "CAUSAL_LM")
    config.require("bias", "none")
    config.require("init_lora_weights", *_KEEP_THE_BASE)
    for name, value in config.values.items():
        if value and (name in _NOT_APPLIED or (name.startswith("use_") and name != "use_rslora")):
            raise JaxirError(f"it has {name}, which is not supported; merge it into the model with PEFT")
    return config


def scale_of(config: Config, rank: int, *names: str) -> float:
    """For a module, or a parameter, that goes by one of these names. Its rank is that of its tensors."""
    alphas = config.section("alpha_pattern")
    try:
        matches = (key for key in alphas.values for name in names if re.match(rf"(.*\.)?({key})$", name))
        key = next(matches, None)
    except re.error as error:
        raise JaxirError(f"alpha_pattern has a key that is no regular expression: {error}") from None
    alpha = config.number("lora_alpha", 8) if key is None else alphas.number(key)
    return float(alpha) / rank ** (0.5 if config.flag("use_rslora", False) else 1)


def swaps_experts(config: Config) -> bool:
    """Whether it may come from a PEFT before 0.19, which took an expert's outputs for its inputs."""
    return [int(n) for n in re.findall(r"\d{1,9}", config.text("peft_version", "0"))[:2]] < [0, 19]
