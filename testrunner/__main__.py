"""Entry point of `python -m testrunner`."""

from testrunner.cli import main

raise SystemExit(main())
