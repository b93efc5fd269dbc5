"""Finding registries: tables that a decorator or base class fills, as `@register` may fill `HANDLERS`.

Code that reads such a table uses a function or class without naming it. `makers` and `readers` return None
when they cannot tell, and the caller then selects every job that loads the file.
"""

from testrunner.impact.by_traces.classes import Classes
from testrunner.impact.by_traces.program import Program, Site
from testrunner.impact.outlines.parts import Sign, Write

_HOOKS = ("__new__", "__init__", "__call__", "__init_subclass__")


def makers(program: Program, classes: Classes, head: Site) -> list[str] | None:
    """The names of the decorators, metaclasses and `__init_subclass__` hooks that run for a new class."""
    found: list[str] = []
    for site in classes.lineage(head):
        hook = f"{site.part.full_name}.__init_subclass__"
        found += [hook] * any(part.full_name == hook for part in program.new(site.path))
        found += site.part.makers
        if not all(classes.keeps_no_track(site, base) for base in classes.library_bases(site)):
            return None
    return found


def readers(program: Program, classes: Classes, maker: str, jobs: int) -> list[tuple[str, Site]] | None:
    """The code that reads the tables which the decorator or hook `maker` fills, as (table name, part)."""
    writers, found = _registering_functions(program, classes, maker, jobs), []
    for writer in writers:
        if Sign.FILLS_ARGUMENT in writer.part.uses.signs:
            return None
        for write in writer.part.uses.writes:
            if not program.is_ours(write.package or ""):
                return None
            if not write.name.startswith("__") and not _is_private(program, classes, writer, write):
                found += [
                    (write.name, site)
                    for site in program.users(write.name)
                    if not _only_tests_key(program, site, write.name, jobs)
                    and not (site in writers and write in site.part.uses.writes)
                ]
    return found if writers else None


def _only_tests_key(program: Program, site: Site, table: str, jobs: int) -> bool:
    """Whether the code only tests `key in table` and runs in all `jobs`, as a check for duplicates does.

    Such code never gets an entry's value. reach.py separately follows code that spells a changed key.
    """
    return table in site.part.uses.keys_of and not jobs & ~program.runners(site)


def _is_private(program: Program, classes: Classes, writer: Site, write: Write) -> bool:
    """Whether a write goes to a local variable, or to an instance attribute in a constructor."""
    if not write.is_attribute:
        return not any(
            {write.name, "*"}.intersection(part.names) for part in program.new(writer.path) if not part.owner
        )
    owners = {*writer.part.owner[-1:], *_bases(classes, writer)}
    is_field = not any(owners.intersection(site.part.owner[-1:]) for site in program.binding(write.name))
    return write.package is None and writer.part.name in ("__init__", "__new__") and is_field


def _registering_functions(program: Program, classes: Classes, maker: str, jobs: int) -> list[Site]:
    """The functions that `maker` may have called on import. Empty unless it ran in all `jobs`."""
    by_name: dict[str, list[Site]] = {}
    for site in program.run_by_all(jobs):
        part = site.part
        for name in (part.full_name, *part.owner[-1:]) if part.name in _HOOKS else part.names:
            by_name.setdefault(name, []).append(site)
    found: list[Site] = []
    queue = [maker]
    while queue:
        for site in by_name.pop(queue.pop(), ()):
            found.append(site)
            uses = site.part.uses
            queue += [*uses.variables, *uses.attributes, *uses.passed, *(name for _, name in uses.imported)]
            queue += _bases(classes, site) if "super" in uses.variables else ()
    return found


def _bases(classes: Classes, method: Site) -> list[str]:
    return [
        base for owner in method.part.owner[-1:] for head in classes.named(owner) for base in head.part.bases
    ]
