import os
import random
import threading
import time

import pytest

from epaup.system import parallel


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sixteen cores, and control groups made of the given files."""

    def describe(memberships, files):
        for name, text in {"own": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(parallel, "_CGROUPS", tmp_path)
    monkeypatch.setattr(parallel, "_OWN_CGROUPS", tmp_path / "own")
    parallel._cpu_limit.cache_clear()
    yield describe
    parallel._cpu_limit.cache_clear()


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": str(quota), f"{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("memberships", "files", "threads"),
    [
        ("0::/", {}, 12),
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/abc", version_1("cpu,cpuacct", 400_000), 4),
        ("4:cpuset:/a\n1:cpu:/job", version_1("cpu/job", 500_000) | version_1("cpu", -1), 5),
    ],
)
def test_threads_follow_the_cpu_limit(machine, memberships, files, threads):
    machine(memberships, files)
    assert parallel.thread_count() == threads


def test_threads_follow_affinity(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3, 7, 9})
    assert parallel.thread_count() == 3


def test_items_run_at_once_but_no_more_than_one_for_each_thread(machine):
    all_started, in_flight, counts = threading.Barrier(5, timeout=30), set(), []

    def work(number):
        in_flight.add(number)
        all_started.wait()
        return number

    def finish(number):
        counts.append(len(in_flight))
        in_flight.remove(number)

    parallel.in_order(work, range(40), finish, most_threads=5)
    assert max(counts) == 5


@pytest.mark.parametrize("stage", ["items", "work", "finish", None])
def test_results_finish_in_order_up_to_the_first_failure(machine, stage):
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
