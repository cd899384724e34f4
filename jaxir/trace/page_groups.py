"""Divides a pool's layers into groups of one size, so that a page of any group can serve any other."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from jaxir.trace.plan import PageGroup

_MOST_GROUPS = 12  # about; the host keeps a table for each
_WHOLE_CONTEXT = 8  # what a layer without a window is taken to hold, in windows


class PageGroups:
    """Each kind of layer fills its own groups. The last of them may have places that no layer takes."""

    def __init__(self, kinds: Mapping[str, Mapping[int, PageGroup]]) -> None:
        """`kinds` has, for each pool, the kind of each of its members."""
        self.groups: list[PageGroup] = []
        self.layers: dict[str, int] = {}
        """For each pool, in a group."""
        self.places: dict[tuple[str, int], tuple[int, int]] = {}
        """For a pool's member, its group and its layer there."""
        for pool, members in kinds.items():
            alike = defaultdict[PageGroup, list[int]](list)
            for member, kind in members.items():
                alike[kind].append(member)
            size = self.layers[pool] = _best_size(alike)
            for kind, layers in alike.items():
                for index, member in enumerate(layers):
                    if index % size == 0:
                        self.groups.append(kind)
                    self.places[pool, member] = len(self.groups) - 1, index % size


def _best_size(alike: Mapping[PageGroup, Collection[int]]) -> int:
    """The largest of those that waste least."""

    def waste(size: int) -> int:
        return sum(-len(each) % size * (1 if kind.window else _WHOLE_CONTEXT) for kind, each in alike.items())

    total = sum(map(len, alike.values()))
    return min(range(total, total // _MOST_GROUPS, -1), key=waste)
