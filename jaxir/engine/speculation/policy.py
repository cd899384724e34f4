"""How large a draft may be, as the caller puts it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jaxir.checks import check_integer, shown
from jaxir.errors import JaxirError
from jaxir.ops.drafting import MAX_WIDTH

TREE_SIZES = (4, 8, 16, 32, 64)
_MAX_NODES = TREE_SIZES[-1] - 1
_MOST = {"width": MAX_WIDTH, "depth": _MAX_NODES, "nodes": _MAX_NODES}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "auto": {"width": 4, "depth": _MAX_NODES, "nodes": None},
    "fixed": {"width": 1, "depth": 4, "nodes": 15},
    "adaptive": {"width": 4, "depth": 8, "nodes": 15},
}
_FEW_SEQUENCES = 8


@dataclass(frozen=True)
class Policy:
    kind: str
    width: int
    depth: int
    nodes: int | None

    @staticmethod
    def parse(text: Any) -> "Policy":
        """A kind, then perhaps limits, as in "fixed:width=2,depth=3"."""
        if not isinstance(text, str):
            raise JaxirError(f'draft_policy must be text such as "fixed:width=2,depth=3", not {shown(text)}')
        return _parse(text)

    def most_nodes(self, sequences: int) -> int:
        """A tree's padding is not free, so `auto` keeps to sizes that can repay it."""
        if self.nodes is None:
            return 7 if sequences <= _FEW_SEQUENCES else 3
        return self.nodes


@lru_cache(maxsize=64)
def _parse(text: str) -> Policy:
    kind, _, rest = (part.strip() for part in text.partition(":"))
    if kind not in _DEFAULTS:
        raise JaxirError(f"draft_policy must begin with one of {', '.join(_DEFAULTS)}, not {text!r}")
    limits = dict(_DEFAULTS[kind])
    for item in filter(None, rest.split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if name not in _MOST:
            raise JaxirError(f"draft_policy {text!r}: the limits are {', '.join(_MOST)}, not {name!r}")
        limits[name] = int(value) if value.isdecimal() and len(value) < 10 else value
        check_integer(f"draft_policy's {name}", limits[name], 1, _MOST[name])
    return Policy(kind, **limits)


AUTO = Policy.parse("auto")
