"""What earlier sequences computed, found by the ids that they began with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxir.engine.context import Private
from jaxir.ops.cache import PAGE

_ID_BYTES = 4

Ids = Int[np.ndarray, " length"]


@dataclass(eq=False)
class _Node:
    ids: bytes
    """Those of one page. Only a leaf may have fewer."""
    page: int
    parent: "_Node | None"
    children: dict[bytes, "_Node"] = field(default_factory=dict)


class PageTree:
    """A trie with a page at each node. Rows that were computed in different ways have different roots."""

    def __init__(self, forget: Callable[[int], None]) -> None:
        """`forget` hears of each page that leaves the tree."""
        self.pages: dict[int, _Node] = {}  # least recently used first; a child comes before its parent
        self._roots: dict[int, _Node] = {}
        self._forget = forget

    def find(self, root: int, ids: Ids) -> tuple[int, list[int]]:
        """How many of the ids are held, and in which pages. The last page may go on with other ids."""
        node, length, pages = self._root(root), 0, []
        for key in _keys(ids):
            child = node.children.get(key) or _closest(node, key)
            if not child:
                break
            node, shared = child, _shared(child.ids, key)
            length += shared
            pages.append(node.page)
            if shared < PAGE:
                break
        self._touch(node)
        return length, pages

    def add(self, root: int, ids: Ids, pages: Sequence[int]) -> list[int]:
        """Keep the pages that hold these ids. Gives the tree's own, which differ where it had some."""
        node, kept = self._root(root), []
        for key, page in zip(_keys(ids), pages, strict=False):
            child = node.children.get(key) or _closest(node, key)
            if not (child and child.ids.startswith(key)):
                if child and key.startswith(child.ids):
                    self._remove(child)
                if page in self.pages:  # as part of a longer run of ids, which these have cut short
                    break
                child = node.children[key] = self.pages[page] = _Node(key, page, node)
            node = child
            kept.append(node.page)
        self._touch(node)
        return kept

    def evict(self, allowed: Callable[[int], bool]) -> bool:
        """Drop the least recently used leaf whose page is allowed, if there is one."""
        node = next((each for each in self.pages.values() if not each.children and allowed(each.page)), None)
        if node:
            self._remove(node)
        return node is not None

    def _root(self, root: int) -> _Node:
        return self._roots.setdefault(root, _Node(b"", -1, None))

    def _touch(self, node: _Node) -> None:
        while node.parent:
            self.pages[node.page] = self.pages.pop(node.page)
            node = node.parent

    def _remove(self, leaf: _Node) -> None:
        assert leaf.parent
        del leaf.parent.children[leaf.ids], self.pages[leaf.page]
        self._forget(leaf.page)


class Resumption(NamedTuple):
    position: int
    private: Private | None
    fork: int
    """How far the ids agree with any earlier sequence's: a good place for the next checkpoint."""


class Checkpoints:
    """State that is not in pages can resume only where it was saved."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._saved: dict[tuple[int, bytes], Private] = {}  # least recently used first

    def add(self, root: int, ids: Ids, private: Private) -> None:
        key = root, ids.tobytes()
        self._saved.pop(key, None)
        self._saved[key] = private
        if len(self._saved) > self._most:
            del self._saved[next(iter(self._saved))]

    def find(self, root: int, ids: Ids) -> Resumption:
        wanted = ids.tobytes()
        shared = {saved: _shared(saved, wanted) for its_root, saved in self._saved if its_root == root}
        best = max((saved for saved in shared if wanted.startswith(saved)), key=len, default=b"")
        if private := self._saved.get((root, best)):
            self.add(root, ids[: shared[best]], private)
        return Resumption(shared.get(best, 0), private, max(shared.values(), default=0))


def _keys(ids: Ids) -> Iterator[bytes]:
    return (ids[at : at + PAGE].tobytes() for at in range(0, len(ids), PAGE))


def _closest(node: _Node, key: bytes) -> _Node | None:
    first = key[:_ID_BYTES]
    alike = [child for ids, child in node.children.items() if ids.startswith(first)]
    return max(alike, key=lambda child: (_shared(child.ids, key), -len(child.ids)), default=None)


def _shared(a: bytes, b: bytes) -> int:
    return shared_length(np.frombuffer(a, np.int32), np.frombuffer(b, np.int32))


def shared_length(a: Ids, b: Ids) -> int:
    """The length of the prefix that two sequences have in common."""
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if differences.size else size
