"""What else a reader should know about a run."""

from stillhouse.cuts.rescale import inner_size
from stillhouse.run.assess import Assessment
from stillhouse.run.inputs import Inputs
from stillhouse.run.schedule import FEWEST_STEPS
from stillhouse.run.stages import Found


def notes(inputs: Inputs, found: Found, assessed: Assessment) -> list[str]:
    return [*_on_speed(inputs, assessed), *_on_training(inputs, found, assessed), *_on_images(inputs, found)]


def _on_speed(inputs: Inputs, assessed: Assessment) -> list[str]:
    notes, goal, speedup = [], inputs.goal, assessed.candidate.speedup or 0.0
    if inputs.timer.beats_int8:
        notes.append("The teacher's file runs in int8, so the speed is over that file, and not over its float form.")
    if speedup < (goal.speedup or 0):
        notes.append(f"The fastest file that was made falls short of --speedup {goal.speedup:g} in its last timing.")
    if assessed.spread:
        notes.append(f"Timings differed by up to {assessed.spread - 1:.0%}: time the student again on a quiet machine.")
    if goal.shrink and speedup < 1.2:
        notes.append("The student has fewer MACs but is little or no faster here: for speed, ask for --speedup.")
    if assessed.candidate.origin == "uncut":
        notes.append("No cut could be vouched for at this loss, so the student is the teacher's own network.")
    if size := inner_size(assessed.shipped.graph):
        notes.append(f"The student takes the teacher's images, and shrinks them to {size[0]}x{size[1]} itself.")
    return notes


def _on_training(inputs: Inputs, found: Found, assessed: Assessment) -> list[str]:
    notes, steps = [], found.history.step
    if inputs.settings.budget and 0 < steps < FEWEST_STEPS:
        notes.append(f"The budget left time for only {steps} training step(s): a longer one would do better.")
    if found.diverged:
        notes.append("Training diverged, so an earlier candidate ships: try a lower --learning-rate.")
    elif steps and not assessed.shipped.traits.trained:
        notes.append("No trained candidate did better on held-out images, so an untrained one ships.")
    return notes


def _on_images(inputs: Inputs, found: Found) -> list[str]:
    notes, gathered, check, judged = [], found.gathered, inputs.check, found.pool.judge.held_out
    if check and len(check.images) < check.given:
        notes.append(f"Of {check.given} check images, {len(check.images)} count. The others are copies or near copies.")
    if gathered.held_out:
        notes.append(f"Of your images, {len(gathered.held_out.images)} were set aside to judge by, and never learned.")
    elif gathered.own["used"] and not check:
        notes.append("Your images were too few, too alike or too unlike the teacher's data to judge the student by.")
    if gathered.own["used"] and inputs.settings.synthesis != "none" and gathered.survey.own_share < 0.1:
        notes.append("Your images were hardly trained on, since the teacher finds them unlike its data.")
    if inputs.goal.loss and not check and judged.source == "synthesized":
        notes.append(
            "Made-up images can vouch for little. With 50 unlabelled real ones as --images, the students in our "
            "benchmarks were up to 5 times as fast as without, and typically 1.5 times."
        )
    counts, per_class = gathered.counts, found.schedule.per_class
    short = [count for count in counts.distinct if count < per_class] if counts else []
    if counts and short and inputs.settings.balance and not gathered.survey.kind.few:
        count = f"{len(short)} of {len(counts.distinct)} ({short.count(0)} with none)"
        notes.append(f"Classes with under {per_class} different arbitrary images: {count}.")
    if gathered.own["unreadable"]:
        notes.append(f"{gathered.own['unreadable']} unreadable image(s) in --images were skipped.")
    return notes
