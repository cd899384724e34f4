"""Opens models that embed, listen, see and speak. Each imports its modules when it is first called."""

from typing import TYPE_CHECKING, Literal

from jaxir.api.load import choose_mode
from jaxir.convert.sources import ModelSource
from jaxir.convert.tasks import SPEAK

if TYPE_CHECKING:
    from jaxir.media.speak.speaker import Speaker


def load_speaker(
    source: ModelSource = SPEAK.default, *, precision: Literal["fast", "exact"] = "fast"
) -> "Speaker":
    """Load a Piper voice: "rhasspy/piper-voices:NAME", an .onnx or .onnx.json file, or a folder with one."""
    from jaxir.media.speak.speaker import Speaker

    return Speaker(source, choose_mode(precision))
