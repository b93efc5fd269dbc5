"""Run the tests of the project that holds the current directory. See `--help`."""

from testrunner.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
