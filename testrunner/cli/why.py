"""The arguments of `why`."""

from testrunner.app.why import explain
from testrunner.cli.options import Parser, parse, with_run_options
from testrunner.errors import UsageError


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="testrunner why",
        usage="%(prog)s SELECTOR... [options]",
        description="Explain why these modules would run or not, and in which shard. Give the options of the run.",
    )
    options = parse(with_run_options(parser), arguments)
    if not options.selectors:
        raise UsageError("why needs a module to explain, as in: why tests/test_nn.py --changed-since main")
    return explain(options)
