"""What a user asks of a conversion's weights, and the tensors that follow from it."""

import hashlib
import itertools
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir.checks import shown
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.quantise import budget
from jaxir.convert.quantise.imatrix import read_imatrix
from jaxir.convert.quantise.matrices import matrices_of
from jaxir.convert.quantise.mixes import file_type, mix_named, mix_storages, roles_of
from jaxir.convert.quantise.plain import round_plainly
from jaxir.convert.quantise.sections import sections_of
from jaxir.convert.quantise.sequential import round_in_order
from jaxir.convert.quantise.survey import survey, surveyed_losses
from jaxir.convert.quantise.windows import TOKENS, Calibration, Windows, read_windows
from jaxir.convert.quantise.workspace import workspace
from jaxir.convert.scales import ScaledTensor
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.files import as_path
from jaxir.text.lexicon import Lexicon
from jaxir.trace.plan import Plan

_FILE_TYPE = "general.file_type"
_FLOATS = (Storage.F32, Storage.F16, Storage.BF16)
_METHOD = 2  # raise it when what a workspace holds changes its meaning


@dataclass(frozen=True)
class Recipe:
    """The keywords of `to_gguf` that bear on the weights."""

    type: str | None
    size: int | str | None = None
    calibrate: Calibration | None = None
    imatrix: str | os.PathLike[str] | None = None
    calibration_tokens: int = TOKENS

    def __post_init__(self) -> None:
        for pair in (("type", "size"), ("calibrate", "imatrix")):
            if all(getattr(self, name) is not None for name in pair):
                raise JaxirError(f"give {pair[0]} or {pair[1]}, not both")
        if self.type is None and self.size is None and self.informed:
            raise JaxirError("calibrate and imatrix need a type, such as q4_k_m, or a size, such as 2.5GB")
        if self.type is not None:
            mix_named(self.type)
        if self.size is not None:
            _bytes(self.size)

    @property
    def informed(self) -> bool:
        return self.calibrate is not None or self.imatrix is not None

    @contextmanager
    def applied(
        self, checkpoint: Checkpoint, plan: Plan, output: Path, header_bytes: Callable[[Checkpoint], int]
    ) -> Iterator[Checkpoint]:
        """With the new tensors, which can be read within the block."""
        if self.type is None and self.size is None:
            yield checkpoint
            return
        mix = mix_named(self.type or "q4_k_m")  # under a size, for what is not measured
        checkpoint, tensors = _labelled(checkpoint, mix), checkpoint.tensors
        roles = roles_of(checkpoint, plan)
        # Models come in MXFP4 as they were trained, so that any other type would only be larger or worse.
        roles = {name: role for name, role in roles.items() if tensors[name].storage != Storage.MXFP4}
        storages = mix_storages(mix, checkpoint, roles, self.informed)
        planned = {name for spec in plan.stacks.values() for name in spec.tensors}
        shapes = {n: tensors[n].shape for n, to in storages.items() if to not in _FLOATS and n in planned}
        self._check_source(checkpoint, {name: storages[name] for name in shapes})
        room = self._room(checkpoint, storages, shapes, header_bytes)
        importances = {} if self.imatrix is None else read_imatrix(as_path("imatrix", self.imatrix), shapes)

        def finished(rounded: Mapping[str, Tensor]) -> Checkpoint:
            plain = {n: _plain(n, tensors[n], to, importances.get(n)) for n, to in storages.items()}
            result = replace(checkpoint, tensors={**tensors, **plain, **rounded})
            return result if room is None else _labelled(result, _commonest(result.tensors))

        if self.calibrate is None:
            if room is not None:
                losses = budget.guessed_losses(tensors, shapes, roles, importances)
                storages |= budget.allocate(shapes, losses, room)
            if not self.informed and any(to.name.startswith(("IQ1", "IQ2")) for to in storages.values()):
                message = "at two bits or fewer a model loses much without --calibrate or --imatrix"
                warnings.warn(message, JaxirWarning, stacklevel=4)
            yield finished({})
            return

        lexicon = Lexicon(checkpoint.metadata, plan.vocab)
        windows = read_windows(self.calibrate, lexicon, plan.ctx, self.calibration_tokens)
        sections = sections_of(plan, shapes)
        uses = Counter(part.name(key) for part, _ in sections for key in part.watched)
        # A table has no inputs, the head's outputs are too large to keep, and a shared matrix has several.
        surveyed = {name for name in shapes if uses[name] > 1 or roles[name].kind in ("table", "head")}
        with workspace(output, _key(checkpoint, plan, windows, room or mix)) as work:
            survey(plan, tensors, sections, windows, work, surveyed, room is not None)
            if room is not None:
                losses = {name: surveyed_losses(work, sections, name) for name in shapes}
                storages |= budget.allocate(shapes, losses, room)
            yield finished(round_in_order(plan, tensors, storages, sections, windows, work, surveyed))

    def _check_source(self, checkpoint: Checkpoint, storages: Mapping[str, Storage]) -> None:
        measures = self.informed or self.size is not None
        if self.informed and not storages:
            raise JaxirError(
                f"{self.type or 'a size'} quantises none of {checkpoint.path}, so nothing is left to fit"
            )
        for name, storage in storages.items():
            tensor = checkpoint.tensors[name]
            was = (tensor.matrix if isinstance(tensor, ScaledTensor) else tensor).storage
            if was not in _FLOATS and (measures or storage != tensor.storage):
                message = (
                    f"{checkpoint.path} is already quantised ({name} is {was.name}), and rounding again "
                    "adds to its loss; start from safetensors, or from an F16 or BF16 file"
                )
                if measures:
                    raise JaxirError(message)
                warnings.warn(message, JaxirWarning, stacklevel=5)
                return

    def _room(
        self,
        checkpoint: Checkpoint,
        storages: Mapping[str, Storage],
        free: Mapping[str, tuple[int, ...]],
        header_bytes: Callable[[Checkpoint], int],
    ) -> int | None:
        """The bytes that `size` leaves for the matrices whose type is free."""
        if self.size is None:
            return None
        others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in free}
        fixed = sum(budget.padded_bytes(t.shape, storages.get(name, t.storage)) for name, t in others.items())
        fixed += header_bytes(checkpoint)
        if (size := _bytes(self.size)) < (least := fixed + budget.least_bytes(free)):
            narrow = any(shape[-1] % 256 for shape in free.values())
            raise JaxirError(
                f"the size of {size:,} bytes cannot be met: this model's smallest file has {least:,}"
                + ", since the types under 4.5 bits need rows that are a multiple of 256" * narrow
            )
        return size - fixed


def _plain(name: str, tensor: Tensor, storage: Storage, importances: np.ndarray | None) -> Tensor:
    """Nothing is read yet. `importances` has a row for each expert."""

    def read() -> np.ndarray:
        rows = [None] if importances is None else importances
        pairs = zip(matrices_of(name, tensor, len(rows)), rows, strict=True)
        blocks = [round_plainly(matrix, storage, row) for matrix, row in pairs]
        return np.reshape(blocks, (*tensor.shape[:-1], -1))

    return tensor if storage == tensor.storage else Tensor(tensor.shape, storage, read)


def _bytes(size: int | str) -> int:
    from pydantic import ByteSize, TypeAdapter  # slow to import, and seldom needed

    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except (ValueError, OverflowError):
        raise JaxirError(f"size must be bytes, or text such as 2.5GB or 800MiB, not {shown(size)}") from None


def _labelled(checkpoint: Checkpoint, mix: str) -> Checkpoint:
    """The key goes first, since an embedded document has to come last."""
    others = {key: value for key, value in checkpoint.metadata.items() if key != _FILE_TYPE}
    return replace(checkpoint, metadata={_FILE_TYPE: file_type(mix), **others})


def _commonest(tensors: Mapping[str, Tensor]) -> str:
    weights = Counter[str]()
    for tensor in tensors.values():
        weights[tensor.storage.name] += math.prod(tensor.shape)
    return mix_named(weights.most_common(1)[0][0])


def _key(checkpoint: Checkpoint, plan: Plan, windows: Windows, goal: int | str) -> str:
    """All that the result depends on."""
    digest = hashlib.sha256(ascii((_METHOD, goal, plan.document.text, checkpoint.shapes)).encode())
    for array in itertools.chain(windows, (tensor.read() for tensor in checkpoint.tensors.values())):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
