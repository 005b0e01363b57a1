"""A run, top to bottom: make the images, fill a pool with candidates, and choose one."""

from collections.abc import Callable
from dataclasses import dataclass

from stillhouse.carving.carved import CarvedStudents
from stillhouse.run.context import Context
from stillhouse.run.gather import Gathered, gather
from stillhouse.run.inputs import Inputs
from stillhouse.run.named import NamedSearch
from stillhouse.run.prepare import Preparation, StandIns
from stillhouse.run.schedule import Schedule
from stillhouse.run.search import Search
from stillhouse.run.train import Task, Training
from stillhouse.selection.judge import Judge
from stillhouse.selection.pool import Entries, Pool
from stillhouse.settings.options import GatheringOptions, SynthesisOptions
from stillhouse.training.loop import History

# Of more check images, the rest answer only for the student that ships.
_MOST_STEERING = 256


@dataclass(frozen=True)
class Found:
    """Only the first rank's pool holds anything. `diverged` says that a training did."""

    pool: Pool
    gathered: Gathered
    stand_ins: StandIns
    schedule: Schedule
    history: History
    diverged: bool


def find_students(
    inputs: Inputs, schedule: Schedule, context: Context, trains: bool = True, judge_kind: Callable[..., Judge] = Judge
) -> Found:
    teacher, source, settings = inputs.teacher, inputs.source, inputs.settings
    is_carved, options = isinstance(source, CarvedStudents), settings.part(GatheringOptions)
    # A named student has none of the teacher's channels to be moved back by, and needs many different images.
    options = options if is_carved else options.model_copy(update={"recentre": False})
    long_rounds = options.recentre and settings.synthesis == "pixels"
    context.enter("gathering")
    fuse_own = settings.synthesis == "none"
    gathered = gather(teacher, inputs.own, inputs.check, schedule, options, long_rounds, fuse_own, context)
    kind, preparation = (
        gathered.survey.kind,
        Preparation(teacher, gathered, schedule, settings.part(SynthesisOptions), context),
    )
    pool = _empty_pool(inputs, gathered, preparation, schedule, judge_kind, context)

    search: Search | NamedSearch
    stand_ins = preparation.stand_ins(only_a_few=kind.few and bool(inputs.goal.speedup))
    if isinstance(source, CarvedStudents):
        bfloat16 = context.hardware.bfloat16 and not context.hardware.is_gpu
        source.fit_to(stand_ins.for_carving, schedule.batch, stand_ins.recentring, bfloat16)
        search = carving = Search(source, teacher, pool, schedule, kind, trains, context)
        context.by_the_leader(carving.add_simple_ways)
        if not context.ranks.broadcast(lambda: carving.is_satisfied):
            if not preparation.made.is_complete:
                stand_ins = preparation.stand_ins()
                source.fit_to(stand_ins.for_carving, schedule.batch, stand_ins.recentring, bfloat16)
            context.by_the_leader(carving.price)
    else:
        search = NamedSearch(source, stand_ins.for_carving, pool, schedule.batch, bool(settings.int8), context)

    training, kept = Training(teacher, stand_ins, kind, schedule, inputs.timer.target, settings, context), context.kept
    kept.setdefault("history", History(0.0))
    task: Task | None
    while task := kept.get("task") or context.by_the_leader(search.next_task):
        kept["task"] = task
        context.carry_on()
        trained = training.run(task)
        kept["history"], kept["diverged"] = kept["history"].then(trained.history), not trained.students
        context.by_the_leader(lambda: search.take(task, trained))  # noqa: B023
        del kept["task"]
        context.carry_on()
    context.checkpoint()
    return Found(pool, gathered, stand_ins, schedule, kept["history"], kept.get("diverged", False))


def _empty_pool(
    inputs: Inputs,
    gathered: Gathered,
    preparation: Preparation,
    schedule: Schedule,
    judge_kind: Callable[..., Judge],
    context: Context,
) -> Pool:
    """It is judged by the best images there are, but a promise holds only if the check images do not steer."""
    check, doubts = inputs.check, list[str]()
    held_out = check.first(_MOST_STEERING) if check and not inputs.goal.promised else gathered.held_out
    if held_out is None:
        held_out, doubts = preparation.made_to_judge()
    context.reseed("judge")
    flatters, is_far = gathered.survey.kind.few, gathered.survey.fitness in ("far", "dull")
    judge = last_word = judge_kind(inputs.teacher, held_out, schedule.batch, doubts, flatters, is_far)
    if check and (inputs.goal.promised or len(check.images) > _MOST_STEERING):
        last_word = Judge(inputs.teacher, check, schedule.batch)
    entries = context.kept.setdefault("pool", Entries())
    return Pool(inputs.goal, judge, last_word if check else None, inputs.timer, entries)
