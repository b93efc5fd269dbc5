"""Run testrunner with $ARGS appended: split as a shell would split them, and never evaluated."""

import os
import shlex
import sys

from testrunner.cli import main

sys.exit(main([*sys.argv[1:], *shlex.split(os.environ["ARGS"])]))
