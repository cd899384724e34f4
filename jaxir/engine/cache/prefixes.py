"""What earlier sequences computed, found by the ids that they began with."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from jaxir.engine.cache.pages import Pages
from jaxir.engine.cache.sequence import Checkpoint, Entry
from jaxir.ops.cache import PAGE

Keys = tuple[int, ...]
Ids = TypeVar("Ids", Keys, list[int], str)


@dataclass(eq=False)
class Node:
    keys: Keys
    """Those of one page. Only a leaf may have fewer."""
    parent: "Node | None"
    pages: dict[int, int] = field(default_factory=dict)
    """By page group. Each may be lost without the others, as a window's often is."""
    children: list["Node"] = field(default_factory=list)
    """In the order of their keys, of which none begins another."""

    def closest(self, keys: Keys) -> tuple["Node | None", int]:
        """The child that has most of these keys, and how many."""
        at = bisect_left(self.children, keys, key=lambda child: child.keys)
        if at < len(self.children) and self.children[at].keys == keys:
            return self.children[at], len(keys)
        near = [(child, shared_length(child.keys, keys)) for child in self.children[max(at - 1, 0) : at + 1]]
        return max(near, key=lambda pair: pair[1], default=(None, 0))


class PageTree:
    """A trie with pages at each node. Rows that were computed in different ways have different roots."""

    def __init__(self, pools: list[Pages]) -> None:
        """`pools` has that of each page group."""
        self._pools = pools
        self._roots: dict[Hashable, Node] = {}

    def find(self, root: Hashable, keys: Keys) -> tuple[int, list[Node]]:
        """How many of the keys it has seen, and their nodes. The last may go on with other keys."""
        node, length, nodes = self._roots.get(root), 0, list[Node]()
        while node and length == len(nodes) * PAGE < len(keys):
            node, shared = node.closest(keys[length : length + PAGE])
            if node and shared:
                length += shared
                nodes.append(node)
            else:
                break
        return length, nodes

    def add(self, root: Hashable, keys: Keys, pages: Mapping[Entry, int]) -> None:
        """Keep the pages that hold these keys, where it has none for them."""
        node = self._roots.setdefault(root, Node((), None))
        for index, start in enumerate(range(0, len(keys), PAGE)):
            own = keys[start : start + PAGE]
            child, shared = node.closest(own)
            if child and shared == len(own) < len(child.keys):
                return
            if child and shared == len(child.keys) < len(own):
                node.children.remove(child)
                self._uncache(child)
            if not child or shared < len(own):
                insort(node.children, child := Node(own, node), key=lambda each: each.keys)
            node = child
            for group, pool in enumerate(self._pools):
                page = pages.get((group, index))
                if page is not None and group not in node.pages and page not in pool.cached:
                    node.pages[group], pool.cached[page] = page, partial(self._lose, root, node, group)
        self._prune(root, node)

    def forget(self, root: Hashable) -> None:
        nodes = [self._roots.pop(root)] if root in self._roots else []
        while nodes:
            self._uncache(node := nodes.pop())
            nodes += node.children

    def _uncache(self, node: Node) -> None:
        for group, page in node.pages.items():
            self._pools[group].uncache(page)

    def _lose(self, root: Hashable, node: Node, group: int) -> None:
        del node.pages[group]
        self._prune(root, node)

    def _prune(self, root: Hashable, node: Node) -> None:
        while not (node.pages or node.children):
            if not node.parent:
                del self._roots[root]
                return
            node.parent.children.remove(node)
            node = node.parent


class Checkpoints:
    """State that is not in pages can resume only where it was saved."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._saved: dict[tuple[Hashable, Keys], Checkpoint] = {}  # least recently used first

    def add(self, root: Hashable, keys: Keys, checkpoint: Checkpoint) -> None:
        self._saved.pop((root, keys), None)
        self._saved[root, keys] = checkpoint
        if len(self._saved) > self._most:
            del self._saved[next(iter(self._saved))]

    def find(self, root: Hashable, keys: Keys) -> tuple[dict[int, Checkpoint], int]:
        """Those on the way to these keys, by position. Also how far the keys agree with any earlier
        sequence's, which is a good place for the next checkpoint."""
        found, fork = {}, 0
        for (its_root, saved), checkpoint in self._saved.items():
            shared = shared_length(saved, keys) if its_root == root else 0
            fork = max(fork, shared)
            if shared == len(saved):
                found[shared] = checkpoint
        return found, fork


def shared_length(a: Ids, b: Ids) -> int:
    """The length of the prefix that two sequences have in common."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda at: a[: at + 1] != b[: at + 1])
