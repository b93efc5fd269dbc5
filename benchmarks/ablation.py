"""Each rule that narrows a selection, and the safe answer that would be given without it."""

from unittest import mock

from testrunner.impact.by_traces import (
    classes,
    edits,
    implicit_uses,
    import_order,
    members,
    name_links,
    registries,
)
from testrunner.impact.by_traces.rules import TraceRules

RULES = {
    "members by their own names": (members.Members, "users", -1),
    "lazy packages": (name_links.NameLinks, "_is_lazy_loader", False),
    "nested functions apart": (edits, "_changed_layers", {}),
    "the tables of decorators": (registries, "readers", None),
    "tests for a key": (registries, "_only_tests_key", False),
    "private writes": (registries, "_is_private", False),
    "plain sibling classes": (classes.Classes, "_has_plain_sibling", False),
    "plain classes": (classes.Classes, "_was_plain", False),
    "names in plugins": (implicit_uses.ImplicitUses, "_may_be_fixture", True),
    "imports that load nothing new": (import_order.ImportOrder, "loads_nothing_new", False),
    "proven imports": (import_order.ImportOrder, "proven_importers", 0),
    "other loaders": (import_order.ImportOrder, "other_loaders", 0),
    "new submodules": (import_order.ImportOrder, "_is_new_in", False),
    "linter tables": (TraceRules, "differs_in_linting", False),
}


def without(rule: str):
    owner, name, answer = RULES[rule]
    return mock.patch.object(owner, name, lambda *_: answer)
