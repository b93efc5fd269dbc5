"""The places of cases in their module's order, counted from 1, and written as ranges such as "1-4,7"."""

import re
from collections.abc import Iterable, Sequence

PATTERN = r"\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*"


def written(places: Iterable[int]) -> str:
    """`places` are in ascending order."""
    spans: list[range] = []
    for place in places:
        start = spans.pop().start if spans and spans[-1].stop == place else place
        spans.append(range(start, place + 1))
    return _text(spans)


def ranges(text: str) -> list[range]:
    return [
        range(int(first), int(last or first) + 1) for first, last in re.findall(r"(\d+)(?:-(\d+))?", text)
    ]


def cases_at(text: str, cases: Sequence[str]) -> list[str]:
    return [case for span in ranges(text) for case in cases[max(0, span.start - 1) : span.stop - 1]]


def first(text: str, count: int) -> str:
    """The first `count` of these places."""
    spans = []
    for span in ranges(text):
        spans.append(span[:count])
        count -= len(spans[-1])
    return _text(filter(None, spans))


def _text(spans: Iterable[range]) -> str:
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
