"""Which functions have run, in any thread, found without a trace function and without touching bytecode.

So coverage, debuggers and profilers keep their hooks, and `torch.compile` and numba see the real code.
"""

import sys
from collections.abc import Iterator
from types import CodeType

_IS_FUNCTION = 0x1  # CO_OPTIMIZED: modules and class bodies lack it


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested(constant)


def _functions(module: CodeType) -> list[CodeType]:
    return [code for code in nested(module) if code.co_flags & _IS_FUNCTION]


if sys.version_info >= (3, 12):

    class Calls:
        """`sys.monitoring` reports the first start of each watched code object, and is then off for it.

        Watching all code would rewrite each library function that a fork runs, and so copy its page.
        """

        def __init__(self) -> None:
            self._started: list[CodeType] = []
            monitoring, note = sys.monitoring, self._started.append
            disable = monitoring.DISABLE

            def start(code: CodeType, offset: int) -> object:
                note(code)
                return disable

            # Ids 0, 1, 2 and 5 belong to debuggers, coverage, profilers and optimizers.
            tool = next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)
            self._tool, self.works = tool, tool is not None
            if tool is not None:
                monitoring.use_tool_id(tool, "testrunner")
                monitoring.register_callback(tool, monitoring.events.PY_START, start)

        def watch(self, module: CodeType) -> None:
            if self._tool is not None:
                for code in _functions(module):
                    sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.PY_START)

        def drain(self) -> list[CodeType]:
            """The watched functions that first ran since the last call."""
            started = self._started[:]
            del self._started[: len(started)]
            return started

else:
    import ctypes

    # In 3.11 a code object starts with its header, three pointers, `int co_flags` and `short co_warmup`.
    _WARMUP_OFFSET = object.__basicsize__ + 4 * ctypes.sizeof(ctypes.c_void_p) + ctypes.sizeof(ctypes.c_int)
    _COLD = -8

    def _warmup(code: CodeType) -> ctypes.c_short:
        """A live view of the counter, valid while `code` is."""
        return ctypes.c_short.from_address(id(code) + _WARMUP_OFFSET)

    def _counts() -> bool:
        probe = eval("lambda: None")
        counter = _warmup(probe.__code__)
        before = counter.value
        probe()
        return (before, counter.value) == (_COLD, _COLD + 1)

    class Calls:
        """CPython 3.11 counts each code object's first starts, to know when to specialize it. We read that.

        It costs nothing while tests run, where a profile function nearly doubles their time.
        """

        def __init__(self) -> None:
            self._cold: list[tuple[CodeType, ctypes.c_short]] = []
            self.works = sys.implementation.name == "cpython" and _counts()

        def watch(self, module: CodeType) -> None:
            if self.works:
                self._cold += [(code, _warmup(code)) for code in _functions(module)]

        def drain(self) -> list[CodeType]:
            """The watched functions that first ran since the last call."""
            watched, self._cold = self._cold, []
            started = []
            for entry in watched:
                if entry[1].value == _COLD:
                    self._cold.append(entry)
                else:
                    started.append(entry[0])
            return started
