"""Whisper as transformers computes it, and sounds to give it."""

import io

import av
import numpy as np
from tokenizers import pre_tokenizers

from tests.support.data import reference

LANGUAGES = ["en", "zh", "de"]
WINDOW = 2
"""Of the tiny model, in seconds."""
STORY = (
    "It was a bright cold morning when we left the village. We carried bread, water and warm clothes. "
    "By noon the path had become steep, and the children were tired. An old shepherd told us that a storm "
    "was coming from the north. We thanked him and walked on, because the next house was still far away. "
    "In the evening the rain began, and the river rose above the bridge. Nobody slept well that night. "
    "The next day was clear, and from the top of the mountain we could see the ocean. A small boat was "
    "waiting for us. The captain counted our money twice, and then he looked at the sky for a long time. "
    "He said that the wind would change before dinner. At last we sailed away toward the islands."
)


def save_tiny(folder, multilingual=True):
    torch, transformers = reference("torch"), reference("transformers")
    names = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm"]
    markers = [f"<|{name}|>" for name in (*names, "startofprev", "nospeech", "notimestamps")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "at", markers[0]]
    tokenizer = transformers.WhisperTokenizer({piece: n for n, piece in enumerate(pieces)}, [("a", "t")])
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.add_tokens([f"<|{tick / 50:.2f}|>" for tick in range(50 * WINDOW + 1)])
    ids = tokenizer.get_vocab()
    roles = {f"{role}_token_id": ids[markers[0]] for role in ("bos", "eos", "pad")}
    roles["decoder_start_token_id"] = ids[markers[1]]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        max_source_positions=50 * WINDOW,
        max_target_positions=96,
        **roles,
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(
                noise * (0.7 if "embed" in name or "proj_out" in name else 3 / weight[0].numel() ** 0.5)
            )
        else:
            weight.copy_(noise / 8 + name.endswith("weight"))
    choices = {
        "lang_to_id": {f"<|{code}|>": ids[f"<|{code}|>"] for code in LANGUAGES},
        "forced_decoder_ids": [[1, None], [2, ids["<|transcribe|>"]]],
        "task_to_id": {task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
    }
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=multilingual,
        no_timestamps_token_id=ids["<|notimestamps|>"],
        prev_sot_token_id=ids["<|startofprev|>"],
        suppress_tokens=[*range(100, 256), *(ids[each] for each in markers[1:-1])],
        begin_suppress_tokens=[roles["eos_token_id"]],
        max_initial_timestamp_index=10,
        max_length=96,
        **roles,
        **choices if multilingual else {},
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=WINDOW)
    for each in (model, tokenizer, extractor):
        each.save_pretrained(folder)
    return Reference(folder)


class Reference:
    def __init__(self, folder):
        transformers = reference("transformers")
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
        self.tokenizer = transformers.WhisperTokenizer.from_pretrained(folder)
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)

    def features(self, samples):
        padding = "longest" if len(samples) > self.extractor.n_samples else "max_length"
        options = {"sampling_rate": 16000, "truncation": False, "padding": padding, "return_tensors": "pt"}
        return self.extractor(samples, **options).input_features

    def tokens(self, samples, prompt=None, **options):
        """Without timestamps."""
        if prompt:
            options["prompt_ids"] = self.tokenizer.get_prompt_ids(prompt, "pt")
        (ids,) = self.model.generate(
            self.features(samples), force_unique_generate_call=True, **options
        ).tolist()
        first = ids.index(self.model.generation_config.no_timestamps_token_id) + 1
        return [token for token in ids[first:] if token != self.tokenizer.eos_token_id]

    def segments(self, samples, **options):
        """The end and the tokens, without timestamps, of each that starts within the recording."""
        options |= {"return_timestamps": True, "return_segments": True}
        (found,) = self.model.generate(self.features(samples), **options)["segments"]
        seconds = len(samples) / 16000
        said = [(min(round(float(s["end"]), 2), seconds), self.words(s["tokens"].tolist())) for s in found]
        return [(end, tokens) for end, tokens in said if self.tokenizer.decode(tokens).strip()]

    def words(self, tokens):
        return [token for token in tokens if token < self.tokenizer.eos_token_id]

    def language(self, samples):
        (token,) = self.model.detect_language(self.features(samples[: self.extractor.n_samples]))
        return self.tokenizer.decode([token]).strip("<|>")


def babble(seconds, rate=16000, seed=0):
    """Chords that come and go as syllables do."""
    time, rng = np.arange(round(seconds * rate)) / rate, np.random.default_rng(seed)
    parts = (
        np.sin(2 * np.pi * pitch * time) * np.sin(pace * time) ** 4
        for pitch, pace in zip(rng.uniform(100, 3500, 8), rng.uniform(5, 12, 8), strict=True)
    )
    return (sum(parts) / 10).astype(np.float32)


def encoded(samples, rate, container, codec, layout="mono", **options):
    """A file's bytes. `samples` has time first."""
    with av.open(file := io.BytesIO(), "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
