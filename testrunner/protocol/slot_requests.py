"""What the runner and the process of a slot say to each other, and what a job asks of its slot."""

from dataclasses import field

from testrunner.protocol.messages import message

SOCKET = "socket"  # in the slot's folder, where the runner waits for the slot to connect
COSTLY_SECONDS = 0.25  # set-up that is quicker is repeated if it cannot be forked
COSTLY_START_SECONDS = 1.0  # the same for the start of a session, which concerns every module

# The labels with which a job says in `Stale` why it must start again.
WANTS = "slot: fixtures"  # its slot should first set up some fixtures. The reason is a list of `Want`
ALONE = "slot: alone"  # it must run without a slot's set-up
RENEW = "slot: renew"  # an earlier job has spoiled what the slot holds
AGAIN = "slot: again"  # a case has failed, and must show whether it always does
OWN_START = "slot: conftests"  # its conftests must be there when the session starts
SLOT_LABELS = (WANTS, ALONE, AGAIN, RENEW, OWN_START)
FAILED_IN_SLOT = "a case failed with the session fixtures of its slot"  # a reason for `ALONE`
QUICK = "is quick and only makes a value"  # a reason to refuse a fixture, like the next
FAILS = "fails or skips"


@message
class Want:
    """A session or package fixture that a job needs."""

    name: str
    folders: list[str]  # those that pytest has entered on its way to the job's module
    after: list[str] = field(default_factory=list)  # the fixtures that the case sets up before it
    params: dict[str, int] = field(default_factory=dict)  # by fixture: the index of its parameter
    databases: list[list[str]] = field(default_factory=list)  # those that pytest-django would create


@message
class Prepare:
    """To a slot: leave the packages that do not hold `folder`, and set up `wants`."""

    folder: str
    wants: list[Want] = field(default_factory=list)
    databases: list[str] = field(default_factory=list)  # further ones, which the run's modules seem to need


@message
class SlotState:
    """From a slot, when its session has started and after each `Prepare`."""

    fixtures: list[str] = field(default_factory=list)  # those that it holds
    packages: list[str] = field(default_factory=list)  # the folders of those with package scope
    seconds: float = 0.0  # what the start and the fixtures took
    is_exclusive: bool = False  # it holds something that a second session must not set up beside it
    is_in_vain: bool = False  # the project's fixtures that it holds could be repeated without anyone noticing
    refused: dict[str, str] = field(default_factory=dict)  # fixture -> why each job must set it up itself
    unforkable: str = ""  # why it cannot fork
    runs_jobs: bool = (
        False  # that is too costly to repeat, so the jobs that need it run in the slot's own process
    )
    own_fixtures: list[str] = field(default_factory=list)  # those that only that process holds
    has_twin: bool = False  # a fork from before that still serves the other jobs


@message
class SlotPlan:
    """The part of an `Order` that concerns the slot."""

    conftests: list[str] = field(default_factory=list)  # the folders of those that its session starts with
    may_run_jobs: bool = False  # jobs may run in the slot's own process
    knows_xdist: bool = False  # as in `Survey`
    settled: list[str] = field(default_factory=list)  # the fixtures that the job must not ask for
    elsewhere: list[str] = field(default_factory=list)  # those that only the unforkable process holds
    is_costly: bool = False  # to start another slot for the job
    confirms_failures: bool = True
    may_ask: bool = True
    shares_only_costly: bool = False  # for traces, where all that the slot has done counts for each later job
