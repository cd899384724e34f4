"""Takes the weights out of a voice's ONNX file. Its nodes are read only to name and describe those."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError
from jaxir.extras import from_extra

MAX_BYTES = 2**30
MAX_STEP = 64
SLOPE, LAST_SLOPE = 0.1, 0.01
"""Of the decoder's leaky ReLUs."""

_PARTS = ("enc_p.", "dp.", "flow.", "dec.", "emb_g.")
_DILATED = re.compile(r"\.(convs_sep|in_layers|resblocks)\.")
_BY_USE = {("Gather", 2): "enc_p.emb.weight", ("Exp", 2): "dp.flows.0.log_scale"}
"""Tensors that the export renamed, by the op that takes them first and by their rank."""


@dataclass
class Graph:
    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """By their names in training. A convolution's is laid out as [outputs, taps, inputs]."""
    steps: dict[str, int] = field(default_factory=dict)
    """Each convolution's dilation, or its stride if it is transposed."""
    unread: set[str] = field(default_factory=set)

    def add(self, name: str, values: np.ndarray) -> None:
        stored = Tensor.of(values)

        def read() -> np.ndarray:
            self.unread.discard(name)
            return stored.read()

        self.tensors[name] = Tensor(stored.shape, gguf.GGMLQuantizationType.F32, read)
        self.unread.add(name)

    def refusal(self, what: str) -> JaxirError:
        return JaxirError(f"{self.path} has {what}, which is not supported; use a standard Piper voice")


def read_graph(path: Path) -> Graph:
    stored = _parse(path)
    graph, tensors = Graph(path), {each.name: each for each in stored.initializer}
    described, slopes = set(), []
    for node in stored.node:
        given = [tensors.get(name) for name in node.input]
        if node.op_type in ("Conv", "ConvTranspose") and len(given) > 1 and given[1]:
            _add_convolution(graph, node, [_values(graph, each) for each in given[1:] if each])
            described |= set(node.input)
        elif given and given[0] and (name := _BY_USE.get((node.op_type, len(given[0].dims)))):
            graph.add(name, _values(graph, given[0]))
            described.add(node.input[0])
        elif node.op_type == "LeakyRelu":
            slopes += [each.f for each in node.attribute]
    for name, tensor in tensors.items():
        if name.startswith(_PARTS) and name not in described:
            graph.add(name.replace(".gamma", ".weight").replace(".beta", ".bias"), _values(graph, tensor))
    if "enc_p.proj.weight" not in graph.tensors:
        raise JaxirError(f"{path} is not a Piper voice: it lacks the text encoder of a VITS model")
    if slopes and not np.allclose(slopes, [SLOPE] * (len(slopes) - 1) + [LAST_SLOPE]):
        raise graph.refusal(f"a LeakyRelu whose slope is not {SLOPE}, or {LAST_SLOPE} for the last")
    return graph


def _parse(path: Path) -> Any:
    onnx, protobuf = from_extra("onnx", "media"), from_extra("google.protobuf.message", "media")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise JaxirError(f"{path} has {size:,} bytes; the limit for a voice is {MAX_BYTES:,}")
        return onnx.load_model_from_string(path.read_bytes()).graph  # which opens no other file
    except OSError as error:
        raise JaxirError(f"cannot read {path}: {error.strerror}") from None
    except protobuf.DecodeError:
        raise JaxirError(f"{path} is not an ONNX file, or is cut short; download it again") from None


def _values(graph: Graph, tensor: Any) -> np.ndarray:
    onnx = from_extra("onnx", "media")
    if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data:
        raise graph.refusal(f"the tensor {tensor.name!r} in another file")
    if tensor.data_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
        raise graph.refusal(f"the tensor {tensor.name!r} in a type other than float32 or float16")
    try:
        values = onnx.numpy_helper.to_array(tensor)
    except ValueError:
        values = np.empty(0)
    if not values.size or not np.isfinite(values).all():
        raise JaxirError(f"the tensor {tensor.name!r} in {graph.path} is damaged; download the voice again")
    return values


def _add_convolution(graph: Graph, node: Any, operands: list[np.ndarray]) -> None:
    """Folding a weight norm left the kernel without its name, but not the bias."""
    kernel, *biases = operands
    name = node.input[len(operands)].rpartition(".")[0] or "dec.conv_post"  # the only one with no bias
    settings = {each.name: list(each.ints) for each in node.attribute}
    (stride, *_), (dilation, *_) = (settings.get(key) or [1] for key in ("strides", "dilations"))
    if kernel.ndim != 3 or not (0 < stride <= MAX_STEP and 0 < dilation <= MAX_STEP):
        raise graph.refusal(f"the convolution {name} of shape {list(kernel.shape)} with {settings}")
    taps = kernel.shape[2]
    if node.op_type == "Conv":
        lost, fits = dilation * (taps - 1), stride == 1 and (dilation == 1 or bool(_DILATED.search(name)))
    else:
        lost, fits = taps - stride, dilation == 1 and taps % stride == 0
    pads = [lost / 2] * 2 if ".ffn_layers." in name else settings.get("pads", [0, 0])  # a Pad does theirs
    if not fits or lost % 2 or pads != [lost / 2] * 2 or any(settings.get("output_padding", ())):
        raise graph.refusal(f"the convolution {name} of shape {list(kernel.shape)} with {settings}")
    if node.op_type == "ConvTranspose":  # an ordinary one, whose outputs are `stride` rows side by side
        phases = kernel.reshape(*kernel.shape[:2], -1, stride)[:, :, ::-1]
        kernel = phases.transpose(3, 1, 0, 2).reshape(-1, len(kernel), taps // stride)
        biases = [np.tile(bias, stride) for bias in biases]
    graph.steps[name] = stride * dilation
    graph.add(f"{name}.weight", kernel.transpose(0, 2, 1))
    for bias in biases:
        graph.add(f"{name}.bias", bias)
