"""Time constrained decode beside free decode, in alternating runs. Use an otherwise idle machine.

python scripts/bench/grammar_speed.py model.gguf
"""

import argparse
import statistics
import time
from typing import Any

import jaxir

TEXT, COUNT, FLAG = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "boolean"}
TOKENS = 128


def record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def listed(items: Any, least: int = 1) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least}


RECORDS = {
    "people": record(name=TEXT, age=COUNT, email={"type": "string", "format": "email"}),
    "books": record(title=TEXT, author=TEXT, year=COUNT, summary={"type": "string", "maxLength": 200}),
    "recipes": record(dish=TEXT, ingredients=listed(record(item=TEXT, grams=COUNT)), vegetarian=FLAG),
    "reviews": record(text=TEXT, sentiment={"enum": ["positive", "neutral", "negative"]}),
    "meetings": record(topic=TEXT, date={"type": "string", "format": "date"}, attendees=listed(TEXT)),
    "cities": record(city=TEXT, latitude={"type": "number"}, longitude={"type": "number"}),
    "products": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, description=TEXT),
    "settings": record(key=TEXT, value={"type": ["string", "number", "boolean", "null"]}),
}


def seconds(llm: jaxir.LLM, topics: list[str], constrained: bool) -> float:
    """Prompts are one token, so that only decode is timed. The lists outlast the tokens."""
    schemas = [listed(RECORDS[topic], 40) if constrained else None for topic in topics]
    prompts = [llm.tokenizer.encode(topic)[:1] for topic in topics]
    start = time.perf_counter()
    results = llm.generate_batch(prompts, schema=schemas, max_tokens=TOKENS, ignore_eos=True)
    assert all(len(result.tokens) == TOKENS for result in results)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3, help="passes over the eight schemas")
    given = parser.parse_args()
    llm, topics = jaxir.load(given.model), list(RECORDS)
    for label, batches in (
        ("alone", [[topic] for topic in topics]),
        ("eight schemas in a batch", [topics] * 4),
    ):
        seconds(llm, batches[0], False), seconds(llm, batches[0], True)
        pairs = [(seconds(llm, batch, False), seconds(llm, batch, True)) for batch in batches * given.rounds]
        free, constrained = (
            len(batches[0]) * TOKENS / statistics.median(side) for side in zip(*pairs, strict=True)
        )
        ratios = [a / b for a, b in pairs]
        print(
            f"{label}: {constrained:.1f} tokens/s constrained, {free:.1f} free; median ratio "
            f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f}, {len(pairs)} pairs)"
        )


if __name__ == "__main__":
    main()
