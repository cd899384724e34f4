"""Run GGUF language models as one function that XLA compiles.

These names are the public interface, with the few others that docs/api.md lists.
"""

from jaxir.collector import long_lived

with long_lived():
    from jaxir.api.batcher import Batcher, Ticket
    from jaxir.api.describer import load_describer
    from jaxir.api.llm import LLM
    from jaxir.api.load import load, load_tokenizer
    from jaxir.api.media import load_detector, load_embedder, load_speaker, load_transcriber
    from jaxir.api.session import Session
    from jaxir.convert.adapters.files import load_adapter, save_adapter
    from jaxir.convert.loaded import read_weights, replace_weights
    from jaxir.engine.decode import bind_grammars, decode
    from jaxir.engine.memory import Admission, DeniedError
    from jaxir.engine.results import Chunk, Completion, Score
    from jaxir.errors import JaxirError, JaxirWarning, SchemaError
    from jaxir.media.detection.drawing import draw_detections
    from jaxir.media.detection.results import Detection
    from jaxir.media.embedding.embedder import Embedder
    from jaxir.media.embedding.results import Embeddings
    from jaxir.media.speak.speech import Speech
    from jaxir.media.vision.pictures import EncodedImage
    from jaxir.media.whisper.results import Segment, Transcript
    from jaxir.schema import Grammar
    from jaxir.text import Tokenizer
    from jaxir.trace.adapter import init_adapter
    from jaxir.trace.apply import apply
    from jaxir.trace.forward import commit, forward, init_state
    from jaxir.trace.model import Model
    from jaxir.trace.reset import reset
    from jaxir.trace.state import State

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Admission",
    "Batcher",
    "Chunk",
    "Completion",
    "DeniedError",
    "Detection",
    "Embedder",
    "Embeddings",
    "EncodedImage",
    "Grammar",
    "JaxirError",
    "JaxirWarning",
    "Model",
    "SchemaError",
    "Score",
    "Segment",
    "Session",
    "Speech",
    "State",
    "Ticket",
    "Tokenizer",
    "Transcript",
    "apply",
    "bind_grammars",
    "commit",
    "decode",
    "draw_detections",
    "forward",
    "init_adapter",
    "init_state",
    "load",
    "load_adapter",
    "load_describer",
    "load_detector",
    "load_embedder",
    "load_speaker",
    "load_tokenizer",
    "load_transcriber",
    "read_weights",
    "replace_weights",
    "reset",
    "save_adapter",
]
