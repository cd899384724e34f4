"""Reads an encoder of BERT's kind from a Hugging Face folder or a GGUF file."""

import re
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir.convert.architectures import refuse_rotated_weights
from jaxir.convert.architectures.config import Config
from jaxir.convert.checkpoint import Checkpoint, Metadata
from jaxir.convert.embedding_recipe import reranker_error
from jaxir.convert.hf_reader import read_config, stored_tensors
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.media.embedding.bert import Bert, Names
from jaxir.media.encoder import AttentionNames, Blocks, FeedForwardNames
from jaxir.media.weights import Weights
from jaxir.ops.backend import Backend

_BERT = Names(
    "embeddings.word_embeddings.weight",
    "embeddings.position_embeddings.weight",
    "embeddings.token_type_embeddings.weight",
    "embeddings.LayerNorm",
    "encoder.layer.{}.",
    AttentionNames._make(
        f"attention.{name}"
        for name in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
    ),
    FeedForwardNames("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = _BERT._replace(
    types=None,
    layer="transformer.layer.{}.",
    attention=AttentionNames(
        "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"
    ),
    feed_forward=FeedForwardNames("ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_GGUF = Names(
    "token_embd.weight",
    "position_embd.weight",
    "token_types.weight",
    "token_embd_norm",
    "blk.{}.",
    AttentionNames("attn_q", "attn_k", "attn_v", "attn_output", "attn_output_norm"),
    FeedForwardNames("ffn_up", "ffn_down", "layer_output_norm"),
)

# Layers, width, heads and hidden width, then the activation and the norms' epsilon.
_BERT_SETTINGS = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "layer_norm_eps"),
)
_DISTILBERT_SETTINGS = ("n_layers", "dim", "n_heads", "hidden_dim", "activation", "layer_norm_eps")
_GGUF_SETTINGS = (
    *("bert.block_count", "bert.embedding_length", "bert.attention.head_count", "bert.feed_forward_length"),
    *("bert.hidden_activation", "bert.attention.layer_norm_epsilon"),
)
_WITHIN_A_TASK = re.compile(r"^(bert|roberta|distilbert)\.")
_SPARE = ("pooler.", "cls.", "lm_head.", "vocab_")  # the heads of pre-training


def read_bert_folder(folder: Path, backend: Backend, storage: Storage | None) -> tuple[Bert, Metadata]:
    config = read_config(folder)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    kind = config.text("model_type")
    names, settings = (_DISTILBERT, _DISTILBERT_SETTINGS) if kind == "distilbert" else (_BERT, _BERT_SETTINGS)
    first_position = int(config.count("pad_token_id", 1, least=0)) + 1 if kind.endswith("roberta") else 0
    tensors = {_plain_name(name): tensor for name, tensor in stored_tensors(folder).items()}
    if any(name.startswith("classifier.") for name in tensors):
        raise reranker_error(folder)
    weights = Weights(folder, tensors, backend, storage)
    bert = Bert(weights, names, _blocks(config, settings), first_position)
    weights.refuse_unread(_SPARE)
    return bert, vocabulary_metadata(folder, tensors[names.tokens].shape[0])


def read_bert_gguf(checkpoint: Checkpoint, backend: Backend) -> Bert:
    """The converter gives all of the family one architecture, and drops RoBERTa's unused positions."""
    path, tensors = checkpoint.path, checkpoint.tensors
    refuse_rotated_weights(checkpoint)
    keys = {key: v.item() if isinstance(v, np.generic) else v for key, v in checkpoint.metadata.items()}
    names = _GGUF if _GGUF.types in tensors else _GGUF._replace(types=None)
    weights = Weights(path, tensors, backend)
    bert = Bert(weights, names, _blocks(Config(path, keys), _GGUF_SETTINGS), 0)
    weights.refuse_unread()
    return bert


def _blocks(config: Config, settings: tuple[str, ...]) -> Blocks:
    layers, width, heads, hidden = (int(config.count(name)) for name in settings[:4])
    activation, eps = config.text(settings[4], "gelu"), float(config.number(settings[5], 1e-12))
    return Blocks(layers, width, heads, hidden, activation, eps, norm_first=False)


def _plain_name(name: str) -> str:
    """A model that was saved with a head has a prefix, and the oldest name their norms' tensors in Greek."""
    return _WITHIN_A_TASK.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
