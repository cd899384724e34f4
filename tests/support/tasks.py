"""Small local tasks for lm-evaluation-harness, one of each kind."""

import json
import random

OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
_THINGS = ["apples", "books", "coins", "kites", "lamps", "pears", "ropes", "shells"]
_PEOPLE = ["Ada", "Bo", "Chen", "Dara", "Emil", "Femi"]
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "story",
        "num_fewshot": 0,
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def document(rng):
    a, b, things, person = rng.randint(2, 9), rng.randint(2, 9), rng.choice(_THINGS), rng.choice(_PEOPLE)
    label = rng.randrange(4)
    question = f"{person} has {a} {things} and finds {b} more. How many has {person} now?"
    choices = [f"{a + b + n - label} {things}" for n in range(4)]
    return {"question": question, "choices": choices, "label": label, "story": f"{question} Voilà! " * 6}


def write_task(folder, kind, count, **changes):
    """Its examples come from 200 other documents, in another draw for each question."""
    rng, files = random.Random(0), {}
    for split, size in (("train", 200), ("test", count)):
        files[split] = str(path := folder / f"{kind}-{split}.jsonl")
        path.write_text("".join(json.dumps(document(rng)) + "\n" for _ in range(size)))
    config = {
        "task": kind,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "training_split": "train",
        "test_split": "test",
    }
    (path := folder / f"{kind}.yaml").write_text(json.dumps(config | KINDS[kind] | changes))
    return path
