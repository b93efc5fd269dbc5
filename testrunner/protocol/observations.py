"""What a traced process saw: written by the tracer, and read by the runner."""

import marshal

READ, LISTED, LOOKED = "read", "listed", "looked"
VARIABLE = "variable"  # of the environment. Its name stands in place of a path
STARTED = "started"  # a program that may use any file of the project, unseen
PYPROJECT = "pyproject.toml"
AS_A_PROGRAM = 0  # in place of a function's line: the file ran as `__main__`
ANY_FILE = "*"


class Observations:
    def __init__(self) -> None:
        self.ran: set[tuple[str, int]] = set()  # the file and first line of each function that ran
        self.inspected: set[tuple[str, int]] = set()  # the same for those whose signature was read
        self.loaded: set[str] = set()
        self.preloaded: set[str] = set()  # the files that a server loaded before the job began
        self.used: set[str] = set()  # the files that the job itself used, not just inherited
        self.exposed: set[str] = set()  # modules that a library imported, and may use in any way
        self.fetched: set[str] = set()  # those that `import_module` has handed to the project's code
        self.imports: set[tuple[str, str]] = set()  # (importing file, imported file), as seen in a server
        self.accesses: set[tuple[str, str, tuple[str, ...]]] = set()  # how, path, files that it was for
        self.written: set[tuple[str, bool]] = set()  # files and folders, and whether each was new
        self.opens: set[tuple[str, float]] = set()  # each time that Python opened a data file
        self.periods: set[tuple[float, float]] = set()  # when this process was at work, by the same clock
        self.names: set[str] = set()  # used by code that is no project file: doctests, `python -c`, exec
        self.documented: set[str] = (
            set()
        )  # the qualified names of the objects that were given to `inspect.getdoc`
        self.missing: set[str] = set()  # modules that an import did not find
        self.foreign: set[str] = set()  # top-level names of the modules from outside the project
        self.library_files: set[tuple[str, str]] = set()  # each of those names with each of its files
        self.unrun: set[str] = set()  # extensions, and bytecode that names another file
        # Classes without a library's metaclass or `__init_subclass__`: file, name and the bases' packages.
        self.plain: set[tuple[str, str, tuple[str, ...]]] = set()
        self.inherited: set[str] = set()  # the members that the project's classes have from torch's
        self.seekers: set[str] = set()  # the base packages whose source mentions `__subclasses__`
        self.gaps: set[str] = set()  # why something may be missing

    def take(self) -> bytes:
        """Serialize and clear all sets. A fork can write the bytes without copying the objects' pages."""
        # marshal would sort a set, which takes long.
        data = marshal.dumps({name: list(values) for name, values in vars(self).items()})
        for values in vars(self).values():
            values.clear()
        return data

    def add(self, taken: bytes) -> None:
        for name, values in marshal.loads(taken).items():
            getattr(self, name).update(values)
