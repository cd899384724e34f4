"""`jaxir models`."""

import json
from typing import Annotated

from typer import Option

from jaxir.cli.measure import AsJson
from jaxir.host import describe_bytes


def models(
    remove: Annotated[
        str | None,
        Option(metavar="NAME", help="Delete all that is kept of org/name, or one file, as in org/name:Q8_0."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the hub models that are downloaded or converted, with their sizes, or remove one."""
    from jaxir.convert.cached_models import cached_models, remove_model  # the hub's library is slow to import

    found = cached_models() if remove is None else [remove_model(remove)]
    if as_json:
        rows = [
            {"name": m.name, "bytes": m.size, "parts": [{"name": p.name, "bytes": p.size} for p in m.parts]}
            for m in found
        ]
        print(json.dumps(rows, indent=2))
    elif remove is not None:
        print(f"Removed {found[0].name} ({describe_bytes(found[0].size)})")
    else:
        lines = [
            (each.name if each is model else f"  {each.name}", each.size)
            for model in found
            for each in (model, *model.parts)
        ]
        lines.append(("Total", sum(model.size for model in found)))
        width = max(len(name) for name, _ in lines)
        for name, size in lines:
            print(f"{name:{width}}  {describe_bytes(size):>10}")
