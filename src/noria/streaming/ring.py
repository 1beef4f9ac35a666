"""The ring's bookkeeping: which of its bytes are taken."""

from collections import OrderedDict


class Ring:
    """Hands out ranges in a circle. A range is reused once it and all older ones are given back."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: OrderedDict[int, bool] = OrderedDict()  # by start, oldest first
        self._end = 0  # of the newest range

    def take(self, nbytes: int) -> int | None:
        """The start of a free range, or None until more is given back."""
        if not self._held:
            start, limit = 0, self.capacity
        elif (oldest := next(iter(self._held))) >= self._end:
            start, limit = self._end, oldest
        elif self._end + nbytes <= self.capacity:
            start, limit = self._end, self.capacity
        else:
            start, limit = 0, oldest
        if start + nbytes > limit:
            return None
        self._held[start] = True
        self._end = start + nbytes
        return start

    def give_back(self, start: int) -> None:
        self._held[start] = False
        while self._held and not next(iter(self._held.values())):
            self._held.popitem(last=False)
