"""The tiny model with a longer context, the options to serve it with, and what to ask of it."""

import numpy as np

from tests.support import models

CTX = 4096
HELLO = [{"role": "user", "content": "a secret greeting"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
OPTIONS = "--ctx", CTX, "--max-batch", 2, "--max-queue", 62, "--max-n", 32, "--max-body-bytes", 300_000
OPTIONS += "--cache-bytes", 2**23  # which the prefix cache fills before memory is measured
OPTIONS += "--allow-origin", "https://app.example", "--allow-host", "llm.example"


def write_model(folder):
    """Its template opens a thinking block on request."""
    template = models.CHATML + "{% if thinking %}<think>\n{% endif %}{# </think> #}"
    metadata = {"llama.context_length": np.uint32(2 * CTX), "tokenizer.chat_template": template}
    return models.write_llama(folder / "tiny.gguf", metadata=metadata)
