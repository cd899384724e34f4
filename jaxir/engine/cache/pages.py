"""The pages of one pool. Each is in use by some sequences, or only cached, or blank."""

from collections import OrderedDict
from collections.abc import Callable

from jaxir.ops.mesh import dealt


class Pages:
    """A page that was never taken takes no memory on a CPU. So once `spare` pages are only cached, the
    oldest of them is taken before a new one."""

    def __init__(self, capacity: int, spare: int, shares: int = 1) -> None:
        """New pages come from each of `shares` equal runs in turn, so that their devices have equal work."""
        self.capacity = capacity
        self.users: dict[int, int] = {}
        self.cached: dict[int, Callable[[], None]] = {}
        """With what tells the prefix cache that it has lost the page."""
        self._spare, self._shares = spare, shares
        self._unused: OrderedDict[int, None] = OrderedDict()  # cached; least recently used first
        self._blank: list[int] = []
        self._touched = 0

    @property
    def free(self) -> int:
        """The pages that no sequence has, cached or not."""
        return self.capacity - len(self.users)

    def take(self) -> int:
        """A page to write. One must be free."""
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.capacity and len(self._unused) <= self._spare:
            page, self._touched = dealt(self._touched, self.capacity, self._shares), self._touched + 1
        else:
            page, _ = self._unused.popitem(last=False)
            self.cached.pop(page)()
        self.users[page] = 1
        return page

    def share(self, page: int) -> None:
        self.users[page] = self.users.get(page, 0) + 1
        self._unused.pop(page, None)

    def drop(self, page: int) -> None:
        if users := self.users.pop(page) - 1:
            self.users[page] = users
        elif page in self.cached:
            self._unused[page] = None
        else:
            self._blank.append(page)

    def uncache(self, page: int) -> None:
        del self.cached[page]
        if page in self._unused:
            del self._unused[page]
            self._blank.append(page)
