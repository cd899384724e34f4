"""A tiny random SmolVLM with the real one's tokenizer, and what transformers makes of a conversation."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.data import reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_tiny(folder, side=32, ctx=512):
    from huggingface_hub import snapshot_download

    torch, transformers = reference("torch"), reference("transformers")
    real = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"]))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": side, "patch_size": side // 8},
        text_config=sizes | {"model_type": "llama", "vocab_size": 49280, "max_position_embeddings": ctx},
        scale_factor=4,
        image_token_id=49190,
        pad_token_id=2,
        tie_word_embeddings=False,
    )
    model, generator = transformers.Idefics3ForConditionalGeneration(config), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        vector = 0.3 * noise + (not name.endswith("bias"))
        weight.copy_(vector if weight.ndim == 1 else 1.5 * noise / weight[0].numel() ** 0.5)
    model.save_pretrained(folder)
    changes = {
        "preprocessor_config.json": {
            "size": {"longest_edge": 4 * side},
            "max_image_size": {"longest_edge": side},
        },
        "processor_config.json": {"image_seq_len": 4},
    }
    for path in [*real.glob("*.txt"), *real.glob("*.json")]:
        if path.name in changes:
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | changes[path.name]))
        elif path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    return folder


class Reference:
    def __init__(self, source):
        self.torch, transformers = reference("torch"), reference("transformers")
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.Idefics3ForConditionalGeneration.from_pretrained(source, dtype="float32")
        self.processor = transformers.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(source),
            tokenizer,
            self.model.model.image_seq_len,
            tokenizer.chat_template,
        )

    def inputs(self, messages):
        text = self.processor.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        images = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
        return self.processor(text=text, images=images, return_tensors="pt")

    def greedy(self, messages, count):
        inputs = self.inputs(messages)
        ids = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()


def asking(image, text="What is this?"):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]


def blotches(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
