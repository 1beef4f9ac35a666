"""The beginnings that prompts share, each computed once and kept while it is of use."""

from collections.abc import Iterable, Iterator

from noria.modeling.packed import Segment

# Sharing fewer tokens than this saves less than attending to one more segment costs.
_LEAST_AT_THE_START, _LEAST_FURTHER_ON = 2, 16
_MOST_IDLE = 8


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    count = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        count += 1
    return count


class Prefixes:
    def __init__(self) -> None:
        self._whole: dict[Segment, list[int]] = {}  # all the tokens of each, least recent first

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._whole)

    def match(self, prompt: list[int], following: list[int]) -> tuple[Segment | None, int]:
        """The segment to go on from, and the tokens that it covers. The last one is never covered.

        What the `following` prompt shares beyond that becomes a new segment, not yet added.
        """
        best, covered = None, 0
        for segment, tokens in self._whole.items():
            length = common_length(tokens, prompt[:-1])
            if length >= max(covered + 1, segment.start + 1, _LEAST_AT_THE_START):
                best, covered = segment, length
        shared = common_length(prompt[:-1], following[:-1])
        if shared >= covered + (_LEAST_FURTHER_ON if best else _LEAST_AT_THE_START):
            return Segment(best, covered, prompt[covered:shared]), shared
        return best, covered

    def use(self, segment: Segment | None, prompt: list[int]) -> None:
        for each, _ in segment.lineage(0) if segment else ():
            self._whole[each] = self._whole.pop(each, []) or prompt[: each.end]

    def drop_idle(self, in_use: set[Segment], keep: int = _MOST_IDLE) -> bool:
        """Oldest first. A segment is never older than those that go on from it."""
        idle = [segment for segment in self._whole if segment not in in_use]
        for segment in idle[: max(0, len(idle) - keep)]:
            del self._whole[segment]
        return len(idle) > keep
