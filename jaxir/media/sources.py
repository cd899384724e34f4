"""Opens the folder of a model that is not a language model."""

from jaxir.convert.architectures.config import Config
from jaxir.convert.hf_reader import read_config, stored_tensors
from jaxir.convert.sources import ModelSource, locate, named_type
from jaxir.convert.tasks import Task, require
from jaxir.errors import JaxirError
from jaxir.media.weights import Weights
from jaxir.ops.backend import Backend


def open_folder(source: ModelSource, task: Task, backend: Backend) -> tuple[Config, Weights]:
    path = locate(source, check=lambda path: require(path, task, source))
    if not path.is_dir():
        raise JaxirError(f"{path} is a GGUF file, and this kind of model is read only from safetensors")
    return read_config(path), Weights(path, stored_tensors(path), backend, named_type(source))
