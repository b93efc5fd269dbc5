"""Sharing pytest-django's test databases between the jobs of a slot. Nothing here runs without that plugin."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import product
from typing import Any

import pytest

FIXTURE = "django_db_setup"
_CHOOSER = "_get_databases_for_setup"  # it reads `session.items`


def wanted_by(items: Sequence[pytest.Item]) -> list[list[str]]:
    """The databases that these cases need, and those among them that must be serialized."""
    choose = getattr(sys.modules.get("pytest_django.fixtures"), _CHOOSER, None)
    if choose is None or not getattr(
        getattr(sys.modules.get("django.conf"), "settings", None), "configured", False
    ):
        return []
    try:
        return [sorted(aliases) for aliases in choose(items)]
    except Exception:  # a bad marker, which its case will report
        return []


def widened(databases: list[list[str]], named: list[str]) -> list[list[str]]:
    """Add the databases that other modules name, as a slot would have to start again to create them later."""
    if not any(databases):
        return databases
    configured = set(sys.modules["django.conf"].settings.DATABASES)
    further = configured if "__all__" in named else configured.intersection(named)
    return [sorted(further.union(databases[0])), *databases[1:]]


def implied_by(item: pytest.Item) -> list[str]:
    """The fixture that the plugin will request for this case as it runs, if any."""
    return [FIXTURE] if any(wanted_by([item])) else []


@contextmanager
def choosing(databases: list[list[str]]) -> Iterator[None]:
    """Have the plugin create these databases, in a process that has collected no case."""
    with pytest.MonkeyPatch.context() as patch:
        if databases:
            module = sys.modules["pytest_django.fixtures"]
            patch.setattr(module, _CHOOSER, lambda _: tuple(map(set, databases)))
        yield


def is_plugins_own(definition: Any) -> bool:
    return bool(definition.argname == FIXTURE and definition.func.__module__ == "pytest_django.fixtures")


def close_connections() -> None:
    """Each job opens its own, as under Django's parallel runner. A database in memory stays open."""
    if db := sys.modules.get("django.db"):
        db.connections.close_all()


def models() -> set[Any]:
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return set(apps.get_models()) if apps and apps.ready else set()


def add_tables(known: set[Any], aliases: list[str], blocker: Any) -> Callable[[], None]:
    """Create tables for the models that the job's module has defined. Returns a function that drops them."""
    added, db = models() - known, sys.modules["django.db"]
    if not added:
        return lambda: None
    migrate = import_module("django.core.management.commands.migrate")
    labels = import_module("django.db.migrations.loader").MigrationLoader(None).unmigrated_apps
    earlier = {}
    configs = sys.modules["django.apps"].apps.get_app_configs()
    apps = [app for app in configs if app.models_module and not added.isdisjoint(app.get_models())]
    with blocker.unblock():
        for alias in aliases:
            earlier[alias] = set(db.connections[alias].introspection.table_names())
            # These are the two steps of `migrate --run-syncdb` that concern new models, and far quicker.
            (command := migrate.Command()).verbosity = 0
            command.sync_apps(db.connections[alias], labels)
            # Not the signal itself: the project's own receivers have had it, and may add their rows again.
            for app, step in product(apps, _after_migrating()):
                step(app, verbosity=0, interactive=False, using=alias)

    def drop() -> None:
        with blocker.unblock():
            for alias, tables in earlier.items():
                connection = db.connections[alias]
                if not _is_in_memory(connection):
                    _drop(connection, added, set(connection.introspection.table_names()) - tables)

    return drop


def _after_migrating() -> list[Callable[..., None]]:
    steps = {
        "django.contrib.contenttypes": "create_contenttypes",
        "django.contrib.auth": "create_permissions",
    }
    installed = filter(sys.modules["django.apps"].apps.is_installed, steps)
    return [getattr(import_module(f"{app}.management"), steps[app]) for app in installed]


def _drop(connection: Any, added: set[Any], tables: set[str]) -> None:
    apps = sys.modules["django.apps"].apps
    dropped = [model for model in added if model._meta.db_table in tables and not model._meta.proxy]
    if apps.is_installed("django.contrib.contenttypes"):
        kinds = apps.get_model("contenttypes.ContentType").objects.using(connection.alias)
        for model in added if kinds.model._meta.db_table in connection.introspection.table_names() else ():
            kinds.filter(app_label=model._meta.app_label, model=model._meta.model_name).delete()
    with connection.schema_editor() as editor:
        for model in dropped:
            editor.delete_model(model)


def keep_rows(
    items: Sequence[pytest.Item], aliases: list[str], blocker: Any, *, is_fork: bool
) -> Callable[[], None]:
    """Return a function that puts back the rows that these cases will flush, such as those from migrations.

    In one session the plugin runs such cases last. Here further modules follow them.
    """
    db, saved = sys.modules["django.db"], {}
    with blocker.unblock():
        for alias in aliases if any(map(_flushes, items)) else ():
            if is_fork and _is_in_memory(db.connections[alias]):
                continue
            tables = db.connections[alias].introspection.table_names()
            kinds = [kind for kind in models() if kind._meta.db_table in tables and not kind._meta.proxy]
            rows = (row for kind in kinds for row in kind._base_manager.using(alias).iterator())
            saved[alias] = import_module("django.core.serializers").serialize("json", rows), kinds

    def restore() -> None:
        with blocker.unblock():
            for alias, (text, kinds) in saved.items():
                call_command = import_module("django.core.management").call_command
                call_command(
                    "flush", verbosity=0, interactive=False, database=alias, inhibit_post_migrate=True
                )
                db.connections[alias].creation.deserialize_db_from_string(text)
                with db.connections[alias].cursor() as cursor:
                    style = import_module("django.core.management.color").no_style()
                    for statement in db.connections[alias].ops.sequence_reset_sql(style, kinds):
                        cursor.execute(statement)

    return restore


def _flushes(item: Any) -> bool:
    test, mark = import_module("django.test"), item.get_closest_marker("django_db")
    if (kind := getattr(item, "cls", None)) and issubclass(kind, test.TransactionTestCase):
        return not issubclass(kind, test.TestCase)
    fixtures = {"transactional_db", "live_server", "django_db_reset_sequences"}
    is_marked = mark and (
        any(mark.args[:2]) or mark.kwargs.get("transaction") or mark.kwargs.get("reset_sequences")
    )
    return bool(is_marked or fixtures.intersection(getattr(item, "fixturenames", ())))


def _is_in_memory(connection: Any) -> bool:
    return bool(getattr(connection, "is_in_memory_db", lambda: False)())
