"""Parsing untrusted JUnit XML, with memory use that depends only on the number of test cases."""

from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

_CHUNK = 2**20  # the parser goes on to the end of a chunk even after an error
_DEEPEST = 100
_OTHERS_ALLOWED = 100_000  # other elements allowed in a file, plus _OTHERS_FOR_A_CASE for each test case
_OTHERS_FOR_A_CASE = 100


class _Builder:
    """Builds the tree without text such as tracebacks. Rejects a file with hardly any test cases in it."""

    def __init__(self) -> None:
        self._tree = TreeBuilder()
        self._kept: list[bool] = []  # for each open element
        self._allowance = _OTHERS_ALLOWED

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        is_case = tag == "testcase" and attributes.get("classname") and attributes.get("name")
        self._allowance += _OTHERS_FOR_A_CASE if is_case else -1
        if self._allowance < 0:
            raise ValueError("nearly none of its elements are test cases")
        if len(self._kept) >= _DEEPEST:
            raise ValueError(f"its elements are nested more than {_DEEPEST} deep")
        self._kept.append(not self._kept or _is_needed(tag, attributes))
        if self._kept[-1]:
            attributes.pop("message", None)
            self._tree.start(tag, attributes)

    def end(self, tag: str) -> None:
        if self._kept.pop():
            self._tree.end(tag)

    def close(self) -> Element:
        return self._tree.close()


def _is_needed(tag: str, attributes: dict[str, str]) -> bool:
    if tag == "property":
        return attributes.get("name") == "variant"
    return tag in ("testsuite", "testcase", "properties", "failure", "error", "skipped")


def parse(data: bytes) -> Element:
    """Return the tree of suites, cases and verdicts. Raises ValueError or SyntaxError for a bad file."""
    parser = XMLParser(target=_Builder())
    for start in range(0, len(data), _CHUNK):
        parser.feed(data[start : start + _CHUNK])
    root: Element = parser.close()
    return root
