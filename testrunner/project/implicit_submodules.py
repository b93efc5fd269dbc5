"""The rule for a submodule that a test module uses without importing it, such as `xml.dom` after `import xml`.

A job gets such a submodule only if its own text names it, and some test module imports it at its top level.
`worker/plugin/implicit_submodules.py` applies the rule, and selection asks here what it would give.
"""

from collections.abc import Collection, Iterable, Mapping

from testrunner.model import Job
from testrunner.project.source import Source
from testrunner.protocol.imports import submodules


def named_by(job: Job, sources: Mapping[str, Source]) -> set[str]:
    """Return the dotted names in the job's source that may be submodules and that it does not import."""
    named = {
        name for module in job.modules for chain in sources[module].reaches for name in submodules(chain)
    }
    return named and named - imported_by([job], sources)


def imported_by(jobs: Iterable[Job], sources: Mapping[str, Source]) -> set[str]:
    steps = {step for job in jobs for module in job.modules for step in sources[module].imports}
    return {name for step in steps for name in submodules(step)}


def notes(used: Collection[str]) -> list[str]:
    names, them = ", ".join(sorted(used)), "it" if len(used) == 1 else "them"
    note = f"Tests use {names} without importing {them}, which works only because other test modules do."
    return [note] if used else []
