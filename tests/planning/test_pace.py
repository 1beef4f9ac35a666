import math
import random

import pytest

from noria.planning.pace import Acceptance, PassCost, Work, best_count, reaches, speed_up

GB = 1e9


def cost(streamed=0.0, routed=0.0):
    """An 8B model, or one whose experts are an eighth of it for each token."""
    work = Work(16 * GB) if not routed else Work(0.1 * GB, routed, 1 / 32)
    read = Work(streamed) if not routed else Work(0, streamed, 1 / 32)
    return PassCost(
        work,
        read,
        one_token=work.over(1) / (20 * GB),
        each_token=work.over(1) / 150e9,
        per_byte=1 / (3 * GB),
    )


def depth(cost, chance, rows=1):
    rate = rows / cost.seconds(rows)
    return best_count(cost, rows, reaches([chance] * 24), rate)[0]


def test_depth_follows_acceptance_and_the_cost_of_a_pass():
    streaming, resident = cost(12 * GB), cost()
    assert 0 < depth(streaming, 0.3) < depth(streaming, 0.8) < depth(streaming, 0.95)
    assert depth(resident, 0.8) < depth(streaming, 0.8)


def test_it_turns_off_where_it_loses():
    assert depth(cost(), 0.05) == 0
    assert depth(cost(100 * GB, routed=128 * GB), 0.8) == 0  # each guess reads experts of its own
    assert depth(cost(12 * GB), 0.9, rows=200) == 0
    resident = cost()
    assert speed_up(resident, resident.seconds(1), 0.8, drafting=resident.seconds(1)) == 1


@pytest.mark.parametrize(("disk", "jump"), [(9.0, 1.0), (0.0, 2.5)])
def test_costs_are_learnt_from_passes(disk, jump):
    model, rng = cost(12 * GB * bool(disk)), random.Random(0)

    def truth(tokens):
        busy = math.hypot(0.3 * (jump if tokens > 1 else 1), 0.25 * (tokens - 1))
        return max(busy, disk), max(0, disk - busy)

    for _ in range(80):
        model.note(tokens := rng.choice([1, 2, 4, 16]), *truth(tokens))
    model.note(4, 500, 0)  # the laptop slept
    for tokens in (1, 2, 16):
        assert model.seconds(tokens) == pytest.approx(truth(tokens)[0], rel=0.25)


def test_a_bad_record_fades():
    record = Acceptance()
    for _ in range(30):
        record.note("a", False)
    assert record.chance("a", 0.8) < 0.1 and record.chance("b", 0.8) == pytest.approx(0.8)
    for _ in range(1000):
        record.fade()
    assert record.chance("a", 0.8) > 0.7
