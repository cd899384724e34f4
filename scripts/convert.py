"""Convert a model from Python, and see what each storage type costs.

python scripts/convert.py HuggingFaceTB/SmolLM2-135M-Instruct models/
"""

import argparse
from pathlib import Path

import numpy as np

import jaxir
from jaxir.convert import to_gguf

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a Hugging Face folder, a hub name or a GGUF file")
    parser.add_argument("folder", type=Path, help="where to write the files")
    arguments = parser.parse_args()

    original = jaxir.load(arguments.source, precision="exact", ctx=64)
    ids = original.tokenizer.encode(TEXT)
    expected = original.logits(ids)
    for type in ("f16", "q8_0", "q4_0"):
        path = to_gguf(arguments.source, arguments.folder / f"model.{type}.gguf", type=type)
        error = np.abs(jaxir.load(path, ctx=64).logits(ids) - expected).mean()
        print(f"{path}: {path.stat().st_size / 2**20:,.0f} MiB, logits off by {error:.3f} on average")


if __name__ == "__main__":
    main()
