"""Timing, on made-up clocks."""

import itertools

import pytest

from stillhouse.runtime import timing
from stillhouse.runtime.timing import Runner, latencies, steady_timing


class Machine:
    """Its core is taken away for `turn` seconds after each `turn` of work. Reading a clock takes a microsecond."""

    def __init__(self, monkeypatch, turn=None, tick=1e-9):
        self.worked, self.turn, self.tick = 0.0, turn, tick
        monkeypatch.setattr(timing, "time", self)

    def perf_counter(self):
        self.worked += 1e-6
        return self.worked + (self.worked // self.turn * self.turn if self.turn else 0)

    def processor(self):
        self.worked += 1e-6
        return self.worked // self.tick * self.tick

    def runner(self, *seconds):
        costs = itertools.cycle(seconds)

        def call():
            self.worked += next(costs)

        return Runner(call, self.processor)


@pytest.mark.parametrize(
    ("turn", "tick", "teacher"),
    [(0.003, 1e-9, 0.02), (None, 1 / 64, 0.02), (0.03, 1 / 64, 0.2)],
    ids=["busy", "coarse clock", "busy with a coarse clock"],
)
def test_other_work_and_coarse_clocks_leave_the_times(turn, tick, teacher, monkeypatch):
    machine, seconds = Machine(monkeypatch, turn, tick), [teacher, 0.001, 5e-6]
    assert latencies([machine.runner(each) for each in seconds], 3) == pytest.approx(seconds, rel=0.05)


def test_spells_that_disagree_are_told(monkeypatch):
    machine = Machine(monkeypatch)
    assert steady_timing([machine.runner(0.02), machine.runner(0.01)], 1).is_steady
    slowing = machine.runner(*(0.01 * 1.02**call for call in range(500)))
    assert not steady_timing([machine.runner(0.02), slowing], 1).is_steady
