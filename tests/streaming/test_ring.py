from hypothesis import given
from hypothesis import strategies as st

from noria.streaming.ring import Ring


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40)), max_size=200))
def test_ranges_never_overlap_and_an_empty_ring_never_refuses(steps):
    ring, held = Ring(100), {}
    for take, number in steps:
        if take or not held:
            start = ring.take(number)
            assert start is not None or held
            if start is not None:
                assert 0 <= start <= 100 - number
                assert all(start + number <= s or s + n <= start for s, n in held.items())
                held[start] = number
        else:
            start = list(held)[number % len(held)]
            del held[start]
            ring.give_back(start)


def test_in_order_use_keeps_the_ring_full():
    ring = Ring(100)
    held = [ring.take(25) for _ in range(4)]
    for _ in range(10):
        assert ring.take(25) is None
        ring.give_back(held.pop(0))
        held.append(ring.take(25))
        assert sorted(held) == [0, 25, 50, 75]
