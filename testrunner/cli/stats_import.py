"""The arguments of `stats import`."""

from testrunner.app.import_times import import_times
from testrunner.cli.options import Parser, at_least


def import_parser() -> Parser:
    parser = Parser(
        prog="testrunner stats import",
        description="Add timings to the history, from our times file, PyTorch's files, "
        "pytest-split's .test_durations or JUnit XML.",
    )
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file, a folder or s3://bucket/prefix")
    add("--store", metavar="URL", help="also add them to this shared history")
    add("--history-key", metavar="NAME", help="keep them under this key")
    add("--limit", type=at_least(1), default=1000, metavar="N", help="the newest N of a folder or prefix")
    return parser


def main(arguments: list[str]) -> int:
    options = import_parser().parse_intermixed_args(arguments)
    return import_times(options.sources, options.limit, options.store, options.history_key)
