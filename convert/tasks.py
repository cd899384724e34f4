"""What a model is for, so that asking it for something else gets an answer that says what to do."""

from pathlib import Path
from typing import NamedTuple

from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError


class Task(NamedTuple):
    command: str
    function: str
    does: str
    default: str
    """The model that is used if none is named."""

    def refusal(self, model: object, asked: "Task") -> JaxirError:
        error = OtherTaskError(
            f"{model} {self.does}: use it with `jaxir {self.command}` or jaxir.{self.function}. "
            f"One that {asked.does} is {asked.default}"
        )
        error.task = self
        return error


class OtherTaskError(JaxirError):
    task: Task
    """What the model can do."""


GENERATE = Task("run", "load", "generates text", "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")
DESCRIBE = Task("describe", "load_describer", "describes images", "HuggingFaceTB/SmolVLM-256M-Instruct")
EMBED = Task("embed", "load_embedder", "embeds text", "sentence-transformers/all-MiniLM-L6-v2")
TRANSCRIBE = Task("transcribe", "load_transcriber", "transcribes speech", "openai/whisper-base")
DETECT = Task("detect", "load_detector", "detects objects", "facebook/detr-resnet-50")
SPEAK = Task("speak", "load_speaker", "speaks", "rhasspy/piper-voices:en_US-ljspeech-medium")

BY_ARCHITECTURE = {
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), EMBED),
    "whisper": TRANSCRIBE,
    "detr": DETECT,
}
"""By a folder's `model_type` or a GGUF file's architecture."""


def task_of(path: Path) -> Task | None:
    """None for a language model, and for what is not known at all."""
    if is_voice(path):
        return SPEAK
    if path.is_file():
        name = read_gguf(path).metadata.get("general.architecture")
    else:
        name = read_json(path / "config.json").get("model_type") if (path / "config.json").exists() else None
    return BY_ARCHITECTURE.get(str(name))


def is_voice(path: Path) -> bool:
    """A Piper voice's ONNX file, its settings, or a folder with those."""
    return any(path.glob("*.onnx.json")) if path.is_dir() else path.name.endswith((".onnx", ".onnx.json"))


def require(path: Path, asked: Task, name: object) -> None:
    """`name` is what the user called the model."""
    if (task := task_of(path)) is None:
        known = [each for each, its in BY_ARCHITECTURE.items() if its is asked] or ["Piper"]
        raise JaxirError(
            f"{name} is not a model that {asked.does}; the kinds that are supported are {', '.join(known)}, "
            f"such as {asked.default}. A language model runs with `jaxir run`"
        )
    if task is not asked:
        raise task.refusal(name, asked)
