"""The executor: its bound, its order, its idle threads, and its life after the main thread's."""

import subprocess
import sys
import threading

import pytest

from epaup.system import threads
from epaup.system.threads import Workers


def test_as_many_run_at_once_as_its_size_and_no_more():
    together = threading.Barrier(3)

    def meet(_):
        together.wait(30)
        return threading.current_thread()

    with Workers(3, "test") as workers:
        used = set(workers.map(meet, range(30)))
    assert len(used) == 3 and not any(thread.is_alive() for thread in used)


def test_work_is_taken_in_order_past_failures_and_cancellations():
    done = []
    gate = threading.Event()
    with Workers(1, "test") as workers:
        workers.submit(gate.wait, 30)
        failed = workers.submit(int, "no number")
        futures = [workers.submit(done.append, number) for number in range(4)]
        assert futures[1].cancel()
        gate.set()
    assert done == [0, 2, 3] and isinstance(failed.exception(), ValueError)
    with pytest.raises(RuntimeError, match="shut down"):
        workers.submit(print)


def test_an_idle_thread_ends_and_another_takes_its_place(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    workers = Workers(1, "test")
    for _ in range(200):
        thread = workers.submit(threading.current_thread).result(30)
    thread.join(30)
    assert not thread.is_alive()


PROGRAM = """
import os, threading
from epaup.system.threads import Workers

workers = Workers(2, "test")
workers.submit(int).result()
if os.fork() == 0:
    os._exit(workers.submit(int, "7").result(30))
print(os.waitstatus_to_exitcode(os.wait()[1]))
workers.submit(threading.Event().wait)

def go_on():
    threading.main_thread().join()
    print(workers.submit(int, "8").result(30))

threading.Thread(target=go_on).start()
"""


def test_it_works_after_a_fork_and_after_the_main_thread_and_holds_up_no_exit():
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60, check=True
    )
    assert ran.stdout.split() == ["7", "8"]
