"""Tiny random embedding models, saved by transformers, and the vectors that it gives for them."""

import json

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers, processors

from tests.support.data import reference

AWKWARD = [
    "The cat sat on the mat.",
    "Héllo, naïve CAFÉ! Ångström e\u0301 İstanbul ΟΔΟΣ",
    "東京は日本の首都です。한국어 ภาษาไทย",
    "a llama 🦙👩‍👩‍👧 and a flag 🇫🇷",
    "nul\x00 bell\x07 tab\there\r\nzero\u200bwidth\u00a0space\ufffd",
    "",
    "   ",
    "  two  spaces ",
    "the [SEP] and [CLS] [MASK] <s> </s> <|end|> ##ing",
    "x" * 120 + " it's 3.14",
]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 202}
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def save_encoder(folder, kind="bert", auto="AutoModel"):
    """Gives the model without its head."""
    torch, transformers = reference("torch"), reference("transformers")
    markers = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if kind == "roberta":
        tokenizer = transformers.RobertaTokenizer(_numbered([*markers, *_BYTES, "at"]), [("a", "t")])
    elif kind == "xlm-roberta":
        pieces = ["▁", "▁the", "at", "▁c", *_LETTERS, "<", ">", "é"]
        scored = [(piece, -1 - n / 7) for n, piece in enumerate(pieces)]
        tokenizer = transformers.XLMRobertaTokenizer([*((marker, 0.0) for marker in markers), *scored])
    else:
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "##ing", "[", "]", "東", *_LETTERS]
        tokenizer = transformers.BertTokenizer(_numbered(pieces + [f"##{letter}" for letter in _LETTERS]))
    hidden = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **_SIZES, **hidden)
    model = getattr(transformers, auto).from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(noise / 4 + (weight.ndim == 1 and name.endswith("weight")))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.base_model


def save_byte_tokenizer(folder, template=None, **settings):
    """Its end of text, `<|end|>`, is not the token that ends a generation, as in Qwen3-Embedding."""
    markers = ["<unk>", "<s>", "</s>", "<|end|>"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(_numbered([*markers, *_BYTES, "at"]), [("a", "t")])
    )
    tokenizer.add_special_tokens(markers)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    steps = [processors.ByteLevel()]
    if template:
        steps += [processors.TemplateProcessing(template, special_tokens=list(_numbered(markers).items()))]
    tokenizer.post_processor = processors.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", roles | settings)


def save_modules(folder, pooling, *more, **settings):
    """Make it a sentence-transformers folder."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in more}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", pooling)
    write_json(folder / "sentence_bert_config.json", settings)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def reference_ids(folder, texts, **options):
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(folder)
    return tokenizer(texts, split_special_tokens=True, **options)["input_ids"]


def reference_vectors(model, sequences, pooling="mean", normalize=True):
    torch = reference("torch")
    with torch.no_grad():
        states = [model(torch.tensor([ids])).last_hidden_state[0] for ids in sequences]
    pooled = [{"mean": s.mean(0), "first": s[0], "last": s[-1], "max": s.amax(0)}[pooling] for s in states]
    vectors = torch.stack(pooled)
    return (torch.nn.functional.normalize(vectors) if normalize else vectors).numpy()


def least_cosine(ours, theirs):
    return ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()


def _numbered(pieces):
    return {piece: token for token, piece in enumerate(pieces)}
