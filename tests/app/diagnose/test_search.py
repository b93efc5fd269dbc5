"""Narrowing down causes, and telling them from chance."""

import random

from testrunner.app.diagnose.search import is_significant, smallest


def test_it_finds_exactly_the_needed_items_in_few_rounds():
    draw = random.Random(1)
    for _ in range(200):
        items = list(range(draw.randint(1, 1000)))
        needed, rounds = set(draw.sample(items, min(len(items), draw.randint(1, 3)))), []

        def triggers(lists, needed=needed, rounds=rounds):
            rounds.append(lists)
            return [needed <= set(each) for each in lists]

        assert set(smallest(items, triggers, draw.randint(2, 8))) == needed
        assert len(rounds) <= (8 if len(needed) == 1 else 45)


def test_chance_is_seldom_significant():
    assert is_significant(6, 6, 7) and is_significant(12, 200, 200)
    assert not any(is_significant(*each) for each in [(4, 4, 4), (3, 6, 7), (1, 6, 100), (0, 6, 7)])
