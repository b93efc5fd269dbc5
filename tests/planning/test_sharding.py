"""Shards are disjoint, complete, balanced and independent of the order of their input."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testrunner.errors import UsageError
from testrunner.model import Job, Piece, Settings, Timing, Timings
from testrunner.planning import sharding
from testrunner.planning.ci_shard import from_environment
from testrunner.planning.estimates import estimate
from testrunner.planning.sharding import duration, fewest_shards, fingerprint, partition
from testrunner.project.source import Source

RULES = [Settings(), Settings(serial=True), Settings(group="db"), Settings(cpus=2), Settings(backend="gloo")]


def suite(*modules, overhead=0.0):
    """Each module is its cases' seconds, or those and further fields of its job."""
    jobs, timings = [], {}
    for number, module in enumerate(modules):
        seconds, fields = module if isinstance(module, tuple) else (module, {})
        jobs.append(Job(f"test_{number}.py", **{"splittable": True, **fields}))
        cases = {f"test_{number}.py::test_{index}": cost for index, cost in enumerate(seconds)}
        timings[jobs[-1].key] = Timing(overhead + sum(seconds), overhead, cases)
    return estimate(jobs, Timings(timings), {}), Timings(timings)


def longest(shards, timings, cores=1):
    return max(duration(shard, timings, cores) for shard in shards)


def split(shards):
    return {job.module for shard in shards for job in shard if job.piece}


suites = st.builds(
    lambda modules, overhead: suite(*modules, overhead=overhead),
    st.lists(
        st.tuples(
            st.lists(st.sampled_from([0.0, 0.01, 1.0, 1.0, 7.5, 300.0]), max_size=12),
            st.fixed_dictionaries({"splittable": st.booleans(), "settings": st.sampled_from(RULES)}),
        ),
        max_size=10,
    ),
    st.sampled_from([0.0, 0.5]),
)
machines = {"count": st.integers(1, 12), "cores": st.integers(1, 4)}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@seeded
@given(made=suites, **machines)
def test_each_case_old_or_new_is_in_exactly_one_shard(made, count, cores):
    jobs, timings = made
    shards = partition(jobs, timings, count, cores)
    assert len(shards) == count
    assert all(len({job.key for job in shard}) == len(shard) for shard in shards)
    for job in jobs:
        pieces = [each.piece for shard in shards for each in shard if each.key == job.key]
        assert job.splittable or pieces == [None]
        for case in [*timings.jobs[job.key].cases, "a case that is new"]:
            assert sum(piece is None or (case in piece.cases) != piece.rest for piece in pieces) == 1


@seeded
@given(made=suites, shuffler=st.randoms(use_true_random=False), **machines)
def test_the_order_of_the_input_does_not_matter(made, shuffler, count, cores):
    jobs, timings = made
    mixed = Timings(dict(shuffler.sample(list(timings.jobs.items()), len(jobs))))
    shards = partition(shuffler.sample(jobs, len(jobs)), mixed, count, cores)
    assert shards == partition(jobs, timings, count, cores)
    assert fingerprint(shards) == fingerprint(shard[::-1] for shard in shards)


def test_only_the_module_that_must_be_split_is_split():
    jobs, timings = suite([1.0] * 100, *[[1.0] * 5] * 12)
    shards = partition(jobs, timings, 4)
    assert (split(shards), longest(shards, timings)) == ({"test_0.py"}, 40)
    assert not split(partition(jobs[1:], timings, 4))


def test_pieces_of_a_module_with_whole_classes_name_classes():
    cases = {f"a.py::{owner}test_{n}[x::y]": 10.0 for owner in ("", "TestA::", "TestB::") for n in range(2)}
    job = Job("a.py", splittable=True, whole_classes=True, estimate=60.0)
    timings = Timings({"a.py": Timing(60.0, cases=cases)})
    pieces = [piece for shard in partition([job], timings, 6) for piece in shard]
    assert [piece.estimate for piece in estimate(pieces, timings, {})] == [20.0] * 3
    assert {name for each in pieces for name in each.piece.cases} < {"a.py", "a.py::TestA", "a.py::TestB"}


def test_a_piece_must_be_worth_its_start_up():
    assert not split(partition(*suite([0.1] * 10, overhead=5.0), 4))


def test_unstable_ids_keep_a_module_whole():
    timings = Timings({"a.py": Timing(2.0, 0.0, {"a.py::x": 1.0, "a.py::y": 1.0}, whole=True)})
    assert not split(partition([Job("a.py", splittable=True, estimate=2.0)], timings, 2))


@pytest.mark.parametrize("rule", [Settings(serial=True), Settings(group="db")])
def test_jobs_that_cannot_overlap_are_spread_over_the_machines(rule):
    jobs, timings = suite(*[([10.0], {"settings": rule}), [10.0]] * 4)
    shards = partition(jobs, timings, 2, cores=4)
    assert longest(shards, timings, cores=4) == (30 if rule.serial else 20)


def test_variants_are_placed_apart():
    jobs = [Job("test_a.py", f"v{number}") for number in range(6)]
    timings = Timings({job.key: Timing(5.0 if job.variant == "v3" else 1.0) for job in jobs})
    shards = partition(estimate(jobs, timings, {}), timings, 2)
    assert [[job.variant for job in shard] for shard in shards] == [["v3"], ["v0", "v1", "v2", "v4", "v5"]]


@pytest.mark.parametrize(("target", "count"), [(500, 1), (100, 2), (60, 4), (1, 4)])
def test_a_target_duration_gives_the_fewest_shards_that_help(target, count):
    assert fewest_shards(*suite([50.0], *[[10.0]] * 15), target, cores=1, most=32) == count


def test_a_new_module_costs_what_this_projects_cases_usually_do():
    timings = Timings({"old.py": Timing(21.0, 1.0)})
    sources = {"old.py": Source(cases=10), "new.py": Source(cases=4)}
    jobs = [Job("new.py"), Job("new.py", estimate=3.0), Job("old.py", "gloo")]
    assert [job.estimate for job in estimate(jobs, timings, sources)] == [9.0, 3.0, 21.0]


def test_pieces_selectors_and_partial_timings_are_estimated_by_their_cases():
    cases = {"a.py::T::x[1]": 1.0, "a.py::T::xy": 2.0, "a.py::z": 4.0}
    timings = Timings(
        {"a.py": Timing(7.5, 0.5, cases), "b.py": Timing(1.0, 0.0, {"b.py::x": 1.0}, partial=True)}
    )
    jobs = [
        Job("a.py", select=("a.py::T::x",)),
        Job("a.py", deselect=("a.py::T",)),
        Job("a.py", piece=Piece(1, 2, ("a.py::z",), rest=True)),
        Job("b.py"),
    ]
    sources = {"a.py": Source(cases=7), "b.py": Source(cases=10)}
    assert [job.estimate for job in estimate(jobs, timings, sources)] == [1.5, 4.5, 3.5, 10.0]


def slurm(**values):
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    "environ",
    [
        {"CIRCLE_NODE_INDEX": "1", "CIRCLE_NODE_TOTAL": "3"},
        {"CI_NODE_INDEX": "2", "CI_NODE_TOTAL": "3"},
        {"BUILDKITE_PARALLEL_JOB": "1", "BUILDKITE_PARALLEL_JOB_COUNT": "3"},
        slurm(ID=1, MIN=0, MAX=2, COUNT=3),
        slurm(ID=4, MIN=1, MAX=7, COUNT=3, STEP=3),
    ],
)
def test_each_service_names_the_second_of_three_shards(environ):
    assert from_environment(environ) == (2, 3)


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"CI_NODE_INDEX": "0", "CI_NODE_TOTAL": "3"},
        {"CI_NODE_INDEX": "1"},
        slurm(ID=1, MIN=1, MAX=9, COUNT=3),
        {"CI_NODE_INDEX": "1", "CI_NODE_TOTAL": "3", **slurm(ID=2, MIN=1, MAX=3, COUNT=3)},
    ],
)
def test_an_unclear_environment_is_refused(environ):
    with pytest.raises(UsageError, match="--shard"):
        from_environment(environ)


def test_a_shard_counts_its_slots_set_up_once():
    jobs = [Job(f"test_{number}.py", estimate=1.0) for number in range(8)]
    timings = Timings({job.key: Timing(1.0, setup=10.0) for job in jobs})
    assert sharding.duration(jobs, timings, cores=2) == 14.0
