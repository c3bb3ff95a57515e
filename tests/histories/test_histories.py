from tests.histories.history import WEIGHTS, History
from tests.histories.world import World


def test_a_fleet_keeps_its_promises_through_a_random_history(tmp_path):
    with World(tmp_path) as world:
        history = History(world, seed=0)
        for event in WEIGHTS:  # Each kind once, among random ones.
            for _ in range(2):
                history.step()
            history.step(event)
        history.step("mend_links")
