"""Finding out why one case has the result that it has.

The case is first tried by itself. If that always gives one result, conditions are added until the result changes,
narrowed to the fewest, and tried again beside tries without them. If it does not, seeds and chance are told apart.
"""

import dataclasses

from testrunner.app.diagnose import conditions, randomness
from testrunner.app.diagnose.lab import Lab, OutOfTime, Subject
from testrunner.app.diagnose.tries import Clues, Tries, Unsteady
from testrunner.app.steps import chance
from testrunner.reporting.findings import Finding


def investigate(lab: Lab, subject: Subject, clues: Clues) -> Finding:
    tries = Tries(lab, subject, clues)
    lab.is_serial = False
    lab.first_seed = chance.new_seed() if clues.seed is None else clues.seed
    try:
        found = _explain(tries)
    except OutOfTime as stopped:
        case, seconds = stopped.args
        stuck = (case, seconds) if seconds > lab.budget / 4 else None
        found = dataclasses.replace(tries.so_far, stuck=stuck, was_interrupted=lab.was_interrupted)
        tries.unchecked += tries.stages_left
    if found.kind == "steady":
        found = dataclasses.replace(found, count=(0, sum(each.result == found.usual for each in tries.all)))
    conftests = lab.own_conftests(subject, [step for step in found.steps if step.kind == "import"])
    return dataclasses.replace(found, unchecked=tuple(tries.unchecked), conftests=tuple(conftests))


def _explain(tries: Tries) -> Finding:
    tries.lab.doing = "by itself"
    tries.controls = tries.run([dataclasses.replace(tries.base, seed=tries.lab.first_seed)])
    tries.usual = tries.controls[0].result
    tries.so_far = tries.finding("steady")
    if tries.usual not in tries.clues.results:
        return tries.so_far
    try:
        return conditions.by_conditions(tries)
    except Unsteady:
        if (found := randomness.by_chance(tries)).kind != "copies":
            return found
    # It is steady one try at a time, so the cause of the user's failure may yet be another.
    tries.so_far = found
    try:
        return conditions.by_conditions(tries)
    except Unsteady:
        return randomness.by_chance(tries)
