"""`jaxir detect`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxir.api.media import load_detector
from jaxir.checks import check_number
from jaxir.cli.options import Model, Precision
from jaxir.convert.model_files import model_files
from jaxir.convert.tasks import DETECT
from jaxir.files import check_outputs
from jaxir.media.detection.drawing import draw_detections, format_for, save_image
from jaxir.media.detection.results import THRESHOLD, Detection
from jaxir.media.images import open_image


def detect(
    image: Annotated[Path, Argument(help="An image file.")],
    model: Model = DETECT.default,
    precision: Precision = "fast",
    threshold: Annotated[float, Option(help="Report objects whose score is above this.")] = THRESHOLD,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Also write the image here, with labelled boxes.")
    ] = None,
) -> None:
    """Print the objects in an image as JSON, best first. A box is left, top, right and bottom in pixels."""
    check_number("--threshold", threshold, 0, 1)
    upright = open_image(image)
    if output:
        format_for(output)
        check_outputs([output := output.expanduser()], [image.expanduser(), *model_files(model)])
    found = load_detector(model, precision=precision).detect(upright, threshold=threshold)
    if output:
        save_image(draw_detections(upright, found), output)
    print("[\n" + ",\n".join(f"  {_as_json(each)}" for each in found) + "\n]" if found else "[]")


def _as_json(found: Detection) -> str:
    box = [round(edge, 2) for edge in found.box]
    return json.dumps({"label": found.label, "score": round(found.score, 6), "box": box})
