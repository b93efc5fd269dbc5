"""Finding registries: tables that a decorator or base class fills, as `@register` may fill `HANDLERS`.

Code that reads such a table uses a function or class without naming it. `makers` and `readers` return None
when they cannot tell, and the caller then selects every job that loads the file.
"""

import builtins
import re
import sys

from testrunner.impact.by_traces.program import Program, Site
from testrunner.impact.outlines.used_names import ARGUMENTS
from testrunner.impact.traces.stored_form import Outline, Part, Role

_HOOKS = ("__new__", "__init__", "__call__", "__init_subclass__")


def makers(program: Program, path: str, head: Part) -> list[str] | None:
    """The names of the decorators, metaclasses and `__init_subclass__` hooks that run for a new class."""
    found, queue = [], [Site(path, -1, head)]
    seen = set()
    while queue:
        site = queue.pop()
        hook = f"{site.part.name}.__init_subclass__"
        if any(part.name == hook for part in program.new(site.path)):
            found.append(hook)
        for name in site.part.calls.split():
            if name.startswith("@"):
                found.append(name[1:])
            elif (site.path, name) not in seen and not _is_plain_base(program, site, name):
                seen.add((site.path, name))
                heads = [each for each in _classes_named(program, name) if each[::2] != site[::2]]
                if (
                    not heads
                    and not _had_no_hooks(program, site)
                    and not _has_untracked_sibling(program, site, name)
                ):
                    return None  # a library's class may keep track of its subclasses
                queue += heads
    return found


def readers(program: Program, maker: str, jobs: int) -> list[tuple[str, Site]] | None:
    """The code that reads the tables which the decorator or hook `maker` fills, as (table name, part)."""
    writers, found = _registering_functions(program, [maker], jobs), []
    if not writers and (entries := _functions_called_by(program, maker)):
        writers = _registering_functions(program, entries, jobs)
        found = [(maker, site) for site in program.users(maker)]  # the object may be the table
    for writer in writers:
        words = writer.part.uses.split()
        if ARGUMENTS in words:
            return None
        for word in (word for word in words if word.startswith("!")):
            top, _, name = word.lstrip("!.").rpartition(":")
            if not program.is_ours(top):
                return None
            if not name.startswith("__") and not _is_private(program, writer, word, name):
                users = (
                    site for site in program.users(name) if not _only_tests_key(program, site, name, jobs)
                )
                found += [(name, s) for s in users if s not in writers or word not in s.part.uses.split()]
    return found if writers else None


def _functions_called_by(program: Program, name: str) -> list[str]:
    """The functions that calling `name` may run, if it was defined as `name = Class(function, ...)`."""
    match list(program.binding(name)):
        case [Site(path, _, part)] if part.role is Role.STATEMENT and part.calls:
            functions = {each.name for each in program.old(path) if each.role is Role.BODY}
            if functions.issuperset(part.given.split()):
                return [f"{part.calls}.__call__", *part.given.split()]
    return []


def _only_tests_key(program: Program, site: Site, table: str, jobs: int) -> bool:
    """Whether the code only tests `key in table` and runs in all `jobs`, as a check for duplicates does.

    Such code never gets an entry's value. `Reach` separately follows code that spells a changed key.
    """
    return f"~{table}" in site.part.uses.split() and not jobs & ~program.runners(site)


def _is_private(program: Program, writer: Site, word: str, name: str) -> bool:
    """Whether a write goes to a local variable, or to an instance attribute in a constructor."""
    if word == f"!{name}":
        return not any(name in part.name.split() or part.name == "*" for part in program.new(writer.path))
    owner, _, method = writer.part.name.rpartition(".")
    shared = {f"{each}.{name}" for each in (owner, *_bases(program, writer))}
    is_field = not any(site.part.name in shared for site in program.binding(name))
    return word == f"!.{name}" and method in ("__init__", "__new__") and is_field


def _registering_functions(program: Program, entries: list[str], jobs: int) -> list[Site]:
    """The functions that `entries` may have called on import. Empty unless the first ran in all `jobs`."""
    by_name: dict[str, list[Site]] = {}
    for site in program.run_by_all(jobs):
        owner, _, own = site.part.name.rpartition(".")
        for name in (site.part.name, owner) if own in _HOOKS else (own,):
            by_name.setdefault(name, []).append(site)
    found: list[Site] = []
    queue = list(entries) if entries[0] in by_name else []
    while queue:
        for site in by_name.pop(queue.pop(), ()):
            found.append(site)
            queue += (re.split(r"[.:=!]", word)[-1] for word in site.part.uses.split())
            queue += _bases(program, site) if "super" in site.part.uses.split() else ()
    return found


def _bases(program: Program, method: Site) -> list[str]:
    heads = _classes_named(program, method.part.name.split(".")[-2:][0])
    return [base for head in heads for base in head.part.calls.split()]


def _classes_named(program: Program, name: str) -> list[Site]:
    added = (Site(path, -1, part) for path, edit in program.edits.items() if edit for part in edit.added)
    sites = (*program.binding(name), *added)
    return [
        site for site in sites if (site.part.role, site.part.name.rpartition(".")[2]) == (Role.CLASS, name)
    ]


def _had_no_hooks(program: Program, head: Site) -> bool:
    """Whether this class is unchanged, and the tracer found no base class or hook that tracks it."""
    is_unchanged = head.part.digest in (part.digest for part in program.old(head.path))
    return is_unchanged and head.part.name in program.recording.plain.get(head.path, ())


def _has_untracked_sibling(program: Program, head: Site, base: str) -> bool:
    """Whether the tracer saw another subclass of the library class `base`, and nothing tracked that one."""
    origins = _origins(program.new(head.path), base)
    if (
        base not in head.part.uses.split()
        or len(origins) != 1
        or program.is_ours(re.split(r"[. ]", origins[0])[0])
    ):
        return False
    imports = (site for site in program.mentioning(origins[0]) if site.part.calls == origins[0])
    return any(
        part.name in program.recording.plain.get(path, ())
        and alias.name in part.calls.split()
        and alias.name in part.uses.split()
        and _origins(program.old(path), alias.name) == origins
        for path, _, alias in imports
        for part in program.old(path)
        if part.role is Role.CLASS
    )


def _origins(parts: Outline, name: str) -> list[str]:
    """The import behind each binding of `name` in a file, with "" for a binding that is not an import."""
    binding = (part for part in parts if name in part.name.split() and part.role is not Role.EXPORT)
    return [part.calls if part.role is Role.IMPORT else "" for part in binding]


def _is_plain_base(program: Program, site: Site, base: str) -> bool:
    imports = (part for part in program.new(site.path) if (part.role, part.name) == (Role.IMPORT, base))
    tops = [word.partition(":")[0] for word in site.part.uses.split() if word.endswith(f":{base}")]
    tops += [re.split(r"[. ]", part.calls)[0] for part in imports]
    if not tops:
        return hasattr(builtins, base)
    return all(top == "torch" or top in sys.stdlib_module_names for top in tops)
