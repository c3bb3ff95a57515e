import random
import time

import pytest

from epaup.system import parallel


@pytest.fixture(autouse=True)
def several_threads(monkeypatch):
    monkeypatch.setattr(parallel, "thread_count", lambda: 4)


@pytest.mark.parametrize("stage", ["items", "work", "finish", None])
def test_results_finish_in_order_up_to_the_first_failure(stage):
    draw, finished = random.Random(0), []

    def step(name, number):
        time.sleep(draw.random() / 1000)
        if name == stage and number >= 30:
            raise ValueError(number)
        return number

    def run():
        items = (step("items", number) for number in range(50))
        parallel.in_order(
            lambda n: step("work", n), items, lambda n: finished.append(step("finish", n))
        )

    if stage:
        with pytest.raises(ValueError, match="30"):
            run()
    else:
        run()
    assert finished == list(range(30 if stage else 50))
