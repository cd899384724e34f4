"""Opens models that embed, listen, see and speak. Each imports its modules when it is first called."""

from typing import TYPE_CHECKING, Literal

from jaxir.api.backends import choose_backend, default_kv_format
from jaxir.convert.embedding_recipe import Pooling
from jaxir.convert.sources import ModelSource
from jaxir.convert.tasks import DETECT, EMBED, SPEAK, TRANSCRIBE
from jaxir.media.embedding.embedder import Embedder

if TYPE_CHECKING:
    from jaxir.media.detection.detector import Detector
    from jaxir.media.speak.speaker import Speaker
    from jaxir.media.whisper.transcriber import Transcriber


def load_transcriber(
    source: ModelSource = TRANSCRIBE.default, *, precision: Literal["fast", "exact"] = "fast"
) -> "Transcriber":
    """Load a Whisper model: a folder, "org/name", or "org/name:Q8_0" to quantise its matrices."""
    from jaxir.media.whisper.transcriber import Transcriber

    backend = choose_backend(precision)
    return Transcriber(source, backend, default_kv_format(backend, precision))


def load_detector(
    source: ModelSource = DETECT.default, *, precision: Literal["fast", "exact"] = "fast"
) -> "Detector":
    """Load a DETR model with a ResNet backbone: a folder, or "org/name"."""
    from jaxir.media.detection.detector import Detector

    return Detector(source, choose_backend(precision))


def load_speaker(
    source: ModelSource = SPEAK.default, *, precision: Literal["fast", "exact"] = "fast"
) -> "Speaker":
    """Load a Piper voice: "rhasspy/piper-voices:NAME", an .onnx or .onnx.json file, or a folder with one."""
    from jaxir.media.speak.speaker import Speaker

    return Speaker(source, choose_backend(precision))


def load_embedder(
    source: ModelSource = EMBED.default,
    *,
    precision: Literal["fast", "exact"] = "fast",
    pooling: Pooling | None = None,
) -> Embedder:
    """Load a model that turns text into vectors: an encoder of BERT's kind, or anything that `load` opens.

    Args:
        pooling: Which tokens' states make the vector. By default as the model's files say, or where they
            do not, "mean" for an encoder and "last" for a language model.
    """
    from jaxir.api.embedding import open_embedder

    return open_embedder(source, precision, pooling)
