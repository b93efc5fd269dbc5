"""The arguments of `plan`."""

from pathlib import Path

from testrunner.app.options import Options
from testrunner.app.plan import write_plan
from testrunner.cli.options import Parser, at_least, duration, parse, with_run_options
from testrunner.errors import UsageError
from testrunner.planning.sharding import MAX_SHARDS
from testrunner.reporting.github import MATRIX_LIMIT


def plan_parser() -> Parser:
    parser = Parser(
        prog="testrunner plan",
        usage="%(prog)s (--shards N | --target-duration TIME) [SELECTOR...] [options] -o FILE",
        description="Write a plan. Each shard then runs: testrunner --plan FILE --shard I N",
    )
    group = parser.add_argument_group("the plan")
    size = group.add_mutually_exclusive_group()
    size.add_argument("--shards", type=at_least(1), metavar="N", help="the number of shards")
    size.add_argument(
        "--target-duration", type=duration, metavar="TIME", help="use enough shards for 90s, 10m or 1h30m"
    )
    group.add_argument(
        "--max-shards",
        type=at_least(1),
        default=MATRIX_LIMIT,
        metavar="N",
        help="for --target-duration (default: %(default)s)",
    )
    group.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: only show the shards")
    return with_run_options(parser)


def main(arguments: list[str]) -> int:
    options = parse(plan_parser(), arguments)
    _check(options)
    return write_plan(options, options.shards, options.target_duration, options.max_shards)


def _check(options: Options) -> None:
    if not options.shards and not options.target_duration:
        raise UsageError("plan needs a size. Give --shards N or --target-duration TIME.")
    if max(options.shards or 0, options.max_shards) > MAX_SHARDS:
        raise UsageError(f"a plan has at most {MAX_SHARDS} shards. Ask for fewer.")
    if options.shard or options.shard_from_env or options.plan or options.last_failed or options.changed:
        raise UsageError(
            "--shard, --shard-from-env, --plan, --lf and --changed belong to a run. Drop them from `plan`."
        )
