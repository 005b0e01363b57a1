"""Fills the pool: carves the most promising students, and asks for the training of the best.

It goes in rounds. Each carves a student or a few, may teach an image size and carve from that, and then trains one.
In an open search for speed every second round is plain: it only carves, and closes in on the allowed risk.
Only the first rank runs this, and every rank takes part in the training that it asks for.
"""

import math
from dataclasses import dataclass, field, replace

from stillhouse.carving.carved import CarvedStudents
from stillhouse.carving.quotas import SpeedQuota
from stillhouse.carving.students import Student
from stillhouse.cuts.protocol import Plan
from stillhouse.cuts.quantise import Quantise
from stillhouse.run.context import Context
from stillhouse.run.forecast import Forecast, Learned, only_the_size
from stillhouse.run.schedule import Schedule
from stillhouse.run.train import Task, Trained, stint_for
from stillhouse.run.workshop import INT8_HARMS, Workshop
from stillhouse.selection.candidates import Candidate
from stillhouse.selection.choosing import CLEARLY_FASTER, Rank, allowance, rank, risk
from stillhouse.selection.estimate import Estimate
from stillhouse.selection.pool import Pool
from stillhouse.stand_ins.kinds import Kind
from stillhouse.stand_ins.teacher import Teacher

# For a promise, each round's risk as a share of the changed answers that the goal allows. No check image steers them.
_PROMISE_RUNGS = (0.05, 0.13, 0.24, 0.4, 0.65, 1.0, 1.6, 2.6)
_OPEN_ROUNDS, _PLAIN_TRIES, _MOST_TAUGHT, _MOST_MISSES, _SECOND_THOUGHTS = 7, 4, 3, 8, 4
# In points over the teacher's own risk: a student within this has nothing to gain from more work.
_NEGLIGIBLE = 0.15
# Forecasts are rough, so a student gets its chance if this share of its risk would do.
_DOUBT = 0.8
# A start with this much risk knows next to nothing, and may then train better without the refit. A trial shows.
_HOPELESS, _TRIAL_SHARE = 20.0, 0.12
# With real images, the first round ends at this share of the budget.
_FIRST_CARVING = 0.3


@dataclass(frozen=True)
class Start:
    """The round's best student before its training, with its measured risk and the one expected afterwards."""

    student: Student
    plan: Plan
    speedup: float | None
    estimate: Estimate
    risk: float
    hoped: float


@dataclass
class Position:
    """How far the search has come, for the checkpoint."""

    learned: Learned
    tries: int
    round: int = 0
    start: Start | None = None
    carved: list[str] = field(default_factory=list)
    must_carve: bool = True
    has_simple_ways: bool = False
    carving_seconds: float = 0.0
    on_trial: list[Student] | None = None


class Search:
    def __init__(
        self,
        students: CarvedStudents,
        teacher: Teacher,
        pool: Pool,
        schedule: Schedule,
        kind: Kind,
        trains: bool,
        context: Context,
    ) -> None:
        self.students, self.pool, self.goal = students, pool, students.goal
        self.schedule, self.kind, self.trains, self.context = schedule, kind, trains, context
        # Until a training has been measured. A few real images mend a smaller image well, and made-up ones hardly.
        # Only a search for speed can afford a bold hope, since it may fall back on a milder student.
        from_real_images = (0.2, 0.35) if self.goal.seeks_speed else (0.25, 0.5)
        hopes = (0.45, 0.4) if not kind.few else from_real_images if kind.name == "real" else (0.95, 1.0)
        tries = _PLAIN_TRIES if self._is_open else schedule.tries
        self.at: Position = context.kept.setdefault("position", Position(Learned(*hopes), tries))
        self.workshop = Workshop(students, teacher, pool, self.at.learned, schedule.batch)
        self._make_forecast()

    def _make_forecast(self) -> None:
        self.forecast = Forecast(self.students, self.pool.judge, self.workshop.risk_of_reshaping, self.at.learned)

    def add_simple_ways(self) -> None:
        if not self.at.has_simple_ways and self.goal.is_timed:
            self.context.enter("carving")
            if self.goal.loss:
                self.pool.add(self.students.student({}), "uncut")
            for plan in self.students.simple_plans():
                candidate = self.pool.add(self.students.student(plan), "simple")
                self.forecast.note_speed(plan, candidate.speedup)
                if Quantise.key in plan:
                    self.at.learned.all_in_int8 = max(self._risk(candidate) - self.forecast.floor, 0.0)
        self.at.has_simple_ways = True

    @property
    def is_satisfied(self) -> bool:
        """Whether a fixed goal is met at next to no risk. A fixed number of steps is always taken."""
        if self.goal.seeks_speed or self.context.budget.steps or not self.pool.candidates:
            return False
        unmet, risked, _ = self._rank_of_chosen(None)
        return not unmet and risked - self.forecast.floor < _NEGLIGIBLE

    def price(self) -> None:
        self.context.enter("carving")
        self.context.reseed("pricing")
        self.students.price(self.schedule.priced_images)
        if self.students.int8_pays and self.at.learned.all_in_int8 < INT8_HARMS:
            self.students.carver.make_int8_next_to_free()
        self._make_forecast()

    def next_task(self) -> Task | None:
        """Carves until a student is worth training. None once the search is over."""
        at = self.at
        while not self._is_over():
            self.context.enter("carving")
            self.forecast.will_train = self._may_train()
            if at.tries > 0 and not self._is_pressed() and (plan := self._worth_carving()) is not None:
                self._carve(plan)
            elif at.start and self._is_worth_training(at.start):
                return self._task(at.start)
            elif at.start or self.goal.seeks_speed:
                self._end_round()
            else:
                break
        if self.goal.promised and not self.pool.has_spent_its_tests:
            self._end_round()
        return None

    def take(self, task: Task, trained: Trained) -> None:
        """What came of a task."""
        at, start = self.at, self.at.start
        assert start is not None
        self.context.enter("choosing")
        if task.purpose == "teaching":
            untrained = self.workshop.estimate(task.student)
            taught = [_coming_from(untrained, each) for each in trained.students.values()]
            options, estimates = [task.student, *taught], [untrained, *map(self.workshop.estimate, taught)]
            risks = [risk(each, self.goal) for each in estimates]
            self.forecast.note_trained(only_the_size(start.plan), risks[0], min(risks))
            best = risks.index(min(risks))
            if self._note_taught(only_the_size(start.plan), options[best], estimates[best]):
                at.start, at.must_carve, at.tries = None, True, min(self.schedule.tries, 2)
                if not self.goal.seeks_speed or (self._is_open and self._has_real_images):
                    # The plan was chosen for what training will make of it, so it gets that chance.
                    self._carve(start.plan)
                    at.tries = 0
            return
        students = {origin: _coming_from(start.estimate, each) for origin, each in trained.students.items()}
        results = [(each, self.pool.add(each, origin).estimate) for origin, each in students.items()]
        student, estimate = min([(start.student, start.estimate), *results], key=lambda each: risk(each[1], self.goal))
        risked = risk(estimate, self.goal)
        if task.purpose == "trial" and at.on_trial:
            at.on_trial.pop()
            at.start = replace(start, student=student, estimate=estimate, risk=risked, hoped=risked)
            return
        if not self.goal.plan:
            self.forecast.note_trained(start.plan, start.risk, risked)
            if self.forecast.is_untaught(start.plan) and not self.students.carver.is_fitted(start.plan):
                self._note_taught(start.plan, student, estimate)
        self._end_round()

    def _note_taught(self, plan: Plan, student: Student, estimate: Estimate) -> bool:
        weights, traits = self.workshop.taught_by(student, plan, estimate)
        self.forecast.note_taught(plan, weights, traits)
        return bool(weights)

    @property
    def _is_open(self) -> bool:
        """Whether it seeks the most speed at one risk, with no ladder to climb."""
        return self.goal.seeks_speed and not self.goal.promised and not self.goal.ladder

    @property
    def _has_real_images(self) -> bool:
        return self.kind.name == "real"

    @property
    def _is_plain(self) -> bool:
        return self._is_open and self.at.round % 2 == 0

    @property
    def _rungs(self) -> list[float]:
        goal, floor = self.goal, self.forecast.floor
        shares = [share * (allowance(goal) or 0) for share in _PROMISE_RUNGS] if goal.promised else goal.ladder
        return [floor + each for each in shares]

    @property
    def _allowed(self) -> float | None:
        return rungs[min(self.at.round, len(rungs) - 1)] if (rungs := self._rungs) else allowance(self.goal)

    @property
    def _most_rounds(self) -> int:
        if self.goal.seeks_speed:
            return len(self._rungs) or _OPEN_ROUNDS
        return 2 if self.kind.few and self.context.budget.seconds and not self.goal.plan else 1

    def _is_over(self) -> bool:
        at, budget = self.at, self.context.budget
        if self.goal.promised and self.pool.has_spent_its_tests:
            return True
        is_late = at.round > 0 and not at.start and budget.seconds_left < 1.2 * at.carving_seconds
        return at.round >= self._most_rounds or is_late or self.is_satisfied

    def _is_pressed(self) -> bool:
        """Whether the round's start must do, so that its training gets the time."""
        start, budget = self.at.start, self.context.budget
        if self._is_plain:
            # Real images teach so well that a first training must not wait for the carving to close in.
            is_due = self._has_real_images and self.at.round == 0 and start and self.trains
            return budget.past(_FIRST_CARVING if is_due else 1.0, after=1.2 * self.at.carving_seconds)
        if not start or self._rank(start.speedup, start.hoped)[0] == 2:
            return False
        return budget.seconds_left < 5 * self.at.carving_seconds or (budget.past(0.45) and not self.kind.few)

    def _may_train(self) -> bool:
        budget = self.context.budget
        if self._is_plain:
            return False
        if budget.steps:
            return self.trains and self.context.step < budget.steps
        return self.trains and not budget.past(0.95, after=self.at.carving_seconds * (self.at.start is None))

    def _is_worth_training(self, start: Start) -> bool:
        has_nothing_to_learn = start.risk - self.forecast.floor - self.at.learned.all_in_int8 < _NEGLIGIBLE
        is_fixed = self.context.budget.steps and not self.goal.seeks_speed
        is_whole = start.student.traits.has_whole_layers or self._may_teach(start)
        could_win = is_whole or self.pool.judge.could_vouch_for_training(start.estimate)
        if self._is_open and not self._may_teach(start):
            # Only a student that training would make the fastest to pass.
            hoped = self.forecast.floor + _DOUBT * (start.hoped - self.forecast.floor)
            could_win &= self._rank(_clearly(start.speedup), hoped) < self._rank_of_chosen(self._allowed)
        return self._may_train() and (bool(is_fixed) or (could_win and not has_nothing_to_learn))

    def _may_teach(self, start: Start) -> bool:
        """Whether its image size is taught first, and the student then carved again."""
        has_turns = len(self.at.learned.taught) < (1 if self.context.budget.steps else _MOST_TAUGHT) and self.kind.few
        is_apt = self.forecast.is_untaught(start.plan) and self.students.carver.is_fitted(start.plan)
        return has_turns and is_apt and self._has_room()

    def _has_room(self) -> bool:
        """For more than one training."""
        budget = self.context.budget
        return (budget.steps or math.inf) - self.context.step > 1 and budget.seconds_left > 4 * self.at.carving_seconds

    def _end_round(self) -> None:
        if self.goal.promised:
            self.pool.put_to_the_check(self._allowed or 0)
        at = self.at
        at.round, at.start, at.must_carve = at.round + 1, None, False
        at.tries = _PLAIN_TRIES if self._is_plain else 1 if self._rungs else min(self.schedule.tries, 2)

    def _worth_carving(self) -> Plan | None:
        at, forecast, quota = self.at, self.forecast, self.forecast.quota
        if self.goal.plan:
            return None if at.carved else self.students.carver.from_record(self.goal.plan)
        misses, thoughts = 0, 0
        forecast.barred = forecast.barred if quota else set()
        while misses < _MOST_MISSES and (prospect := forecast.best(self._allowed)):
            route, plan = prospect.route, prospect.priced.plan
            if not self._is_worth(prospect.speedup, prospect.risk):
                return None
            if quota and route not in forecast.confirmed:
                if (confirmed := quota.confirm(route)) is None:
                    forecast.barred.add(route)
                    misses += 1
                    continue
                forecast.confirmed[route], plan, thoughts = confirmed, confirmed.plan, thoughts + 1
                # Timing corrects the cost model, after which another route may look better.
                if thoughts <= _SECOND_THOUGHTS:
                    continue
            if self.workshop.name_of(plan) not in at.carved:
                return plan
            forecast.barred.add(route)
            misses += 1
        if quota and not at.carved:
            return (next(iter(forecast.confirmed.values()), None) or quota.last_resort()).plan
        return None

    def _is_worth(self, speedup: float | None, risked: float) -> bool:
        """Whether a prospect stands a chance against the round's start or, in a new round, against the best so far."""
        at, floor = self.at, self.forecast.floor
        if not at.start and at.must_carve:
            return True
        rival = (
            self._rank(at.start.speedup, at.start.hoped)
            if at.start and not self._is_plain
            else self._rank_of_chosen(self._allowed)
        )
        doubt = 1.0 if self.goal.seeks_speed else 1.15 if at.round else _DOUBT
        return self._rank(_clearly(speedup), floor + doubt * (risked - floor)) < rival

    def _carve(self, plan: Plan) -> None:
        at, forecast, began = self.at, self.forecast, self.context.budget.elapsed
        self.context.reseed("refit")
        at.carved.append(self.workshop.name_of(plan))
        fastest = 0.0
        for each in self.workshop.carved(plan):
            candidate = self.pool.add(each, "taught" if each.traits.trained else "carved")
            own_plan = self.students.carver.from_record(each.plan or {})
            speedup, estimate, risked = candidate.speedup, candidate.estimate, self._risk(candidate)
            forecast.note_carved(own_plan, speedup, risked)
            fastest = max(fastest, speedup or 0)
            start = Start(each, own_plan, speedup, estimate, risked, forecast.after_training(own_plan, risked))
            if not at.start or self._rank(speedup, start.hoped) < self._rank(at.start.speedup, at.start.hoped):
                at.start = start
        at.tries, at.carving_seconds = at.tries - 1, self.context.budget.elapsed - began
        assert at.start is not None
        if isinstance(quota := forecast.quota, SpeedQuota) and len(at.carved) <= 4:
            if self._rank(at.start.speedup, 0)[0]:
                quota.correct_by(at.start.speedup or 1)
            elif quota.was_overcorrected(fastest):
                quota.correct_by(fastest)
                forecast.barred = set()
            else:
                return
            forecast.confirmed, at.tries = {}, max(at.tries, 1)

    def _task(self, start: Start) -> Task:
        at = self.at
        if self._may_teach(start):
            student = self.students.reshaped(only_the_size(start.plan), {})
            return Task(student, stint_for(self._teaching_share(), self.context), "teaching")
        if at.on_trial is None and self._has_room() and self._is_hopeless(start):
            at.on_trial, at.tries = [self.students.student(start.plan, refits=False), start.student], 0
            self.pool.add(at.on_trial[0], "not refitted")
        if at.on_trial:
            return Task(at.on_trial[-1], stint_for(_TRIAL_SHARE, self.context), "trial")
        return Task(start.student, stint_for(self._training_share(), self.context))

    def _training_share(self) -> float:
        """Of what is left."""
        if self.at.round + 1 == self._most_rounds or not self.goal.seeks_speed:
            return 1.0
        if self._rungs:
            return 0.25
        return 0.65 if self._has_real_images else 0.35 + 0.1 * self.at.round

    def _teaching_share(self) -> float:
        """Of what is left. On made-up images no training follows, so it takes what carving again does not need."""
        budget = self.context.budget
        if self._has_real_images or budget.steps:
            return 0.35
        return min(max(1 - 2 * self.at.carving_seconds / budget.seconds_left, 0.25), 0.7)

    def _is_hopeless(self, start: Start) -> bool:
        is_refitted = self.students.options.refit and self.students.carver.is_fitted(start.plan)
        return is_refitted and start.risk > _HOPELESS and not self.kind.few and not self.goal.seeks_speed

    def _risk(self, candidate: Candidate) -> float:
        return risk(candidate.estimate, self.goal)

    def _rank(self, speedup: float | None, risked: float) -> Rank:
        return rank(speedup, risked, self.goal, self._allowed)

    def _rank_of_chosen(self, allowed: float | None) -> Rank:
        ranks = (rank(each.speedup, self._risk(each), self.goal, allowed) for each in self.pool.candidates)
        return min(ranks, default=(math.inf, 0, 0))


def _clearly(speedup: float | None) -> float | None:
    """Less the noise of a timing."""
    return speedup and speedup / CLEARLY_FASTER


def _coming_from(start: Estimate, trained: Student) -> Student:
    return replace(trained, traits=replace(trained.traits, before=max(trained.traits.before, start.signals["moved"])))
