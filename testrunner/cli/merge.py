"""The arguments of `merge`."""

from pathlib import Path

from testrunner.app.merge import merge_reports
from testrunner.cli.options import Parser


def merge_parser() -> Parser:
    parser = Parser(
        prog="testrunner merge",
        description="Join the shards' reports, and verify that every planned case ran exactly once.",
    )
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a report folder, or a folder of them"
    )
    parser.add_argument("--report-dir", type=Path, metavar="DIR", help="default: .testrunner/merged")
    parser.add_argument("--junit-xml", type=Path, metavar="FILE", help="also write the JUnit report here")
    return parser


def main(arguments: list[str]) -> int:
    options = merge_parser().parse_intermixed_args(arguments)
    return merge_reports(options.folders, options.report_dir, options.junit_xml)
