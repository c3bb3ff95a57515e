import random

import pytest

from tests.fuzz import TARGETS, feed


@pytest.mark.parametrize("target", TARGETS)
def test_a_seed_parses_and_its_mutations_raise_only_our_errors(target):
    parser, seeds = TARGETS[target]
    draw = random.Random(target)
    for seed in seeds:
        parser(seed)
        for _ in range(300):
            data = bytearray(seed)
            for _ in range(draw.randint(1, 3)):
                at = draw.randrange(min(len(data), 400) + 1)
                data[at : at + draw.choice([0, 1, 1, 1, 4])] = draw.randbytes(
                    draw.choice([0, 1, 1, 1])
                )
            feed(target, bytes(data))
