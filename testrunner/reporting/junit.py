"""A run as JUnit XML: a suite for each job, pytest's names, and Maven Surefire's elements for retries."""

import time
from collections import Counter
from collections.abc import Callable
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, tostring

from testrunner.model import Job
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult, JobResult, RunRecord
from testrunner.reporting import overview
from testrunner.reporting.text import inline, printable

# By status: the element, and its type. A failure in quarantine must not turn a CI service's view red.
ELEMENTS = {
    "failed": ("failure", "failed"),
    "errored": ("error", "errored"),
    "crashed": ("error", "crashed"),
    "timed out": ("error", "timed out"),
    "not run": ("skipped", "not run"),
    "quarantined": ("skipped", "quarantined"),
    "xfailed": ("skipped", "pytest.xfail"),
    "skipped": ("skipped", "pytest.skip"),
}


def render(record: RunRecord) -> bytes:
    """Return the XML. Suites are serialized one by one, so a large run's tree is never all in memory."""
    totals: Counter[str] = Counter()
    suites = []
    for result in (*record.results, *_run_faults(record)):
        if result.cases:
            counts = _counts(result)
            totals.update(counts)
            suites.append(tostring(_suite(record, result, counts), encoding="unicode"))
    head = (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        f'<testsuites name="testrunner" tests="{totals["tests"]}" failures="{totals["failures"]}" '
        f'errors="{totals["errors"]}" time="{record.seconds:.3f}">'
    )
    return "\n".join([head, *suites, "</testsuites>\n"]).encode()


def complete(data: bytes, record: RunRecord, mask: Callable[[str], str]) -> bytes | None:
    """pytest's own JUnit file, with secrets masked, each case's file, and the faults that pytest cannot know."""
    try:
        root = fromstring(data)
    except ParseError:
        return None
    modules = {
        _names(f"{module}::x", Job(module))[0]: module
        for each in record.results
        for module in each.job.modules
    }
    for element in root.iter():
        element.text = element.text and mask(element.text)
        for name in element.attrib.keys() & ("message", "value", "name"):
            element.set(name, mask(element.attrib[name]))
        if element.tag == "testcase" and "file" not in element.attrib:
            parts = (element.get("classname") or element.get("name", "")).split(".")
            names = (".".join(parts[start:end]) for end in range(len(parts), 0, -1) for start in range(end))
            if module := next(filter(None, map(modules.get, names)), ""):
                element.set("file", inline(module))
    root.extend(_suite(record, result, _counts(result)) for result in _run_faults(record) if result.cases)
    written: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return written


def _run_faults(record: RunRecord) -> list[JobResult]:
    """A made-up suite with an error for each problem of the run, so that a failed run never looks green."""
    faults = overview.problems(record)
    if not faults and not any(case.blocks and case.outcome.is_failure for _, case in record.cases()):
        faults = [f"Not run: {why}" for why in overview.reasons_not_run(record)]
    cases = tuple(
        CaseResult(f"testrunner::problem_{number}", Outcome.ERRORED, reason=fault)
        for number, fault in enumerate(faults, 1)
    )
    return [JobResult(Job("testrunner"), cases)]


def _counts(result: JobResult) -> dict[str, int]:
    tags = Counter(ELEMENTS[status][0] for status in map(overview.status, result.cases) if status in ELEMENTS)
    total = len(result.cases)
    return {"tests": total, "failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}


def _suite(record: RunRecord, result: JobResult, counts: dict[str, int]) -> Element:
    job = result.job
    start = record.started + min((attempt.start for attempt in result.attempts), default=0.0)
    suite = Element(
        "testsuite",
        {"name": inline(job.id), **{name: str(count) for name, count in counts.items()}},
        time=f"{overview.span(result):.3f}",
        timestamp=time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(start)),
    )
    if not job.batched:
        suite.set("file", inline(job.module))
    if job.variant:
        SubElement(SubElement(suite, "properties"), "property", name="variant", value=inline(job.variant))
    suite.extend([_case(result, case) for case in result.cases])
    return suite


def _names(case_id: str, job: Job) -> tuple[str, str]:
    """The classname and name that pytest would write. A fault of a whole module has no classname."""
    path, separator, rest = case_id.partition("::")
    inner, bracket, parameters = rest.partition("[")
    *classes, name = (path.removesuffix(".py").replace("/", ".") + separator + inner).split("::")
    return inline(".".join(classes)), overview.name_in_variant(name + bracket + parameters, job)


def _case(result: JobResult, case: CaseResult) -> Element:
    classname, name = _names(case.id, result.job)
    element = Element("testcase", classname=classname, name=name, time=f"{case.seconds:.3f}")
    element.set("file", inline(module_of(case.id)))
    if case.properties:
        properties = SubElement(element, "properties")
        for key, value in case.properties:
            SubElement(properties, "property", name=inline(key), value=printable(value))
    if found := ELEMENTS.get(overview.status(case)):
        detail, output = _texts(case)
        if case.outcome.is_failure:
            detail = "\n\n".join([detail, *overview.remarks(result.job, case, overview.purposes(result))])
        SubElement(element, found[0], type=found[1], message=inline(case.reason)).text = detail
        if output:
            SubElement(element, "system-out").text = output
    for earlier in case.earlier:
        kind = "Failure" if earlier.outcome is Outcome.FAILED else "Error"
        tag = ("flaky" if case.flaky else "rerun") + kind
        retry = SubElement(element, tag, type=earlier.outcome.value, message=inline(earlier.reason))
        for part, text in zip(("stackTrace", "system-out"), _texts(earlier), strict=True):
            if text:
                SubElement(retry, part).text = text
    return element


def _texts(case: CaseResult) -> tuple[str, str]:
    """The tracebacks and the output of all ranks."""
    details, outputs = [], []
    for section in overview.sections(case):
        heading = f"--- {section.title} ---\n" if section.title else ""
        details += [heading + section.detail] if section.detail else []
        outputs += [heading + section.output] if section.output else []
    return "\n\n".join(details), "\n\n".join(outputs)
