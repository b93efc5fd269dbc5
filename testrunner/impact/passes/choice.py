"""Finding the jobs that have a pass which still holds."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from testrunner.impact.decisions import Decider, Decision
from testrunner.impact.passes import failures, surroundings
from testrunner.impact.passes.database import Database, Head
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import Knowledge, Recording, Trace, Traces

_MOST_ROUNDS = 4


@dataclass
class Choice:
    reasons: dict[str, str] = field(default_factory=dict)  # for the jobs that run, by key
    recordings: list[Recording] = field(default_factory=list)  # those that were consulted


def choose(database: Database, question: Question, ids: Mapping[str, str], packages: str) -> Choice:
    """`ids` maps each job's key to its trace id. One that failed last time needs a pass on this very code.

    Each job is judged by its pass on the most similar code. That makes an undo or another branch count.
    """
    failed = {ids[key]: is_explained for key, is_explained in failures.known(database).items() if key in ids}
    heads = {number: head for number, head in database.heads().items() if head.packages == packages}
    now = database.difference(question.tree.tracked)
    distances = {number: _distance(head, now, question) for number, head in heads.items()}
    candidates: dict[str, list[int]] = defaultdict(list)
    for number in sorted(heads, key=distances.__getitem__):
        is_same_code = not distances[number][0]
        for name in heads[number].passes:
            # Further passes on the same code differ in their data or variables.
            if failed.get(name, True) and (is_same_code or not (candidates[name] or name in failed)):
                candidates[name].append(number)
    choice = Choice(dict.fromkeys(ids, Ground.NEW.because()))
    for round_ in range(_MOST_ROUNDS):
        wanted = {key: ids[key] for key in choice.reasons if len(candidates[ids[key]]) > round_}
        by_recording: dict[int, set[str]] = defaultdict(set)
        for name in wanted.values():
            by_recording[candidates[name][round_]].add(name)
        recordings = [_only(names, database.recording(n, heads[n])) for n, names in by_recording.items()]
        choice.recordings += recordings
        for key, decision in _decide(database, question, recordings, packages).items() if wanted else ():
            if key in wanted and not decision.runs:
                del choice.reasons[key]
            elif key in wanted and not round_:
                choice.reasons[key] = decision.reason
    return choice


def _distance(head: Head, now: Mapping[str, str], question: Question) -> tuple[int, int]:
    """In how many of the tracked Python files a recording differs, and in how many files."""
    paths = {path for path, _ in head.files.items() ^ now.items()}
    paths = {path for path in paths if head.files.get(path) != question.tree.fingerprint(path)}
    return sum(path.endswith(".py") for path in paths), len(paths)


def _only(ids: Collection[str], recording: Recording) -> Recording:
    return replace(
        recording, traces=tuple(each if each.id in ids else Trace("") for each in recording.traces)
    )


def _decide(
    database: Database, question: Question, recordings: list[Recording], packages: str
) -> dict[str, Decision]:
    outlines = database.outlines({each.files.get(path, "") for each in recordings for path in each.loaded})
    looked_for = {surroundings.ALL_LIBRARIES: surroundings.looked_for(database)}
    traces = Traces(recordings=tuple(recordings), outlines=outlines, looked_for=looked_for)
    return Decider(question, Knowledge(traces, packages)).decisions()
