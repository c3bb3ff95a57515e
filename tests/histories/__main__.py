"""Drive a real fleet through random histories, and check its promises after each step."""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

from tests.histories.history import History
from tests.histories.world import World

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000, help="in all")
parser.add_argument("--length", type=int, default=250, help="of each history, in a new fleet")
parser.add_argument("--seed", type=int, default=1, help="of the first history")
options = parser.parse_args()
logging.getLogger("epaup").setLevel(logging.ERROR)

counts = Counter()
for seed, done in enumerate(range(0, options.steps, options.length), options.seed):
    print(f"{done} steps held; seed {seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder, World(Path(folder)) as world:
        history = History(world, seed)
        for _ in range(min(options.length, options.steps - done)):
            history.step()
        history.step("mend_links")
    counts += history.counts
print(f"{options.steps} steps held:", ", ".join(f"{n} {event}" for event, n in counts.items()))
