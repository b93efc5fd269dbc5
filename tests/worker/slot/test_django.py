"""A slot creates pytest-django's databases once, and each module finds them as it would alone."""

import pytest

FILES = {
    "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = settings\npythonpath = .\naddopts = -p pytest_django.plugin",
    "settings.py": """
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "shop"]
        DATABASES = {
            name: {"ENGINE": "django.db.backends.sqlite3", "TEST": {"NAME": f"{name}.db", "DEPENDENCIES": []}}
            for name in ("default", "other")
        }
    """,
    "shop/__init__.py": "",
    "shop/apps.py": """
        from django.apps import AppConfig
        from django.db.models.signals import post_migrate

        def count(**_): print(".", end="", file=open("migrated", "a"))

        class Shop(AppConfig):
            name = "shop"
            def ready(self): post_migrate.connect(count, self)
    """,
    "shop/models.py": "from django.db import models\nclass Country(models.Model): pass",
    "conftest.py": """
        import pytest

        @pytest.fixture(scope="session")
        def django_db_setup(django_db_setup, django_db_blocker):
            from shop.models import Country
            with django_db_blocker.unblock(), open("seeded", "a") as log:
                log.write(".")
                Country.objects.create()
    """,
}
HEAD = "import pytest\nfrom django.db import models\nfrom shop.models import Country\n"
SEEDED = "def test_seed(db): assert Country.objects.count() == 1\n"
FLUSHES = "@pytest.mark.django_db(transaction=True)\ndef test_flush(): Country.objects.create()"
OWN_MODEL = """
class Town(models.Model):
    country = models.ForeignKey(Country, models.CASCADE)
    class Meta: app_label = "shop"

def test_town(db):
    from django.contrib.auth.models import Permission
    Town.objects.create(country=Country.objects.get())
    assert Permission.objects.filter(codename="add_town").count() == 1
"""


def test_flushes_and_models_of_one_module_do_not_reach_the_next(project):
    kinds = (FLUSHES, OWN_MODEL, FLUSHES, OWN_MODEL)
    project.write({**FILES, **{f"test_{n}.py": HEAD + SEEDED + text for n, text in enumerate(kinds)}})
    run = project.run("-j", 1)
    assert run.code == 0 and not run.record.notes, run.output
    assert (project.root / "seeded").read_text() == "." and not list(project.root.glob("*.db*"))


@pytest.mark.parametrize(
    ("databases", "setups"), [("'__all__'", 1), ("['default', 'other']", 1), ("BOTH", 2)]
)
@pytest.mark.thorough(but=1)
def test_a_module_gets_the_further_database_that_it_needs(project, databases, setups):
    other = f"""
BOTH = ["default", "other"]
@pytest.mark.django_db(databases={databases})
def test_it(): Country.objects.using("other").create()
"""
    project.write({**FILES, "test_0.py": HEAD + SEEDED, "test_1.py": HEAD + other})
    run = project.run("-j", 1, "--bring-to-front", "test_0")
    assert run.code == 0 and not run.record.notes, run.output
    assert len((project.root / "seeded").read_text()) == setups


def test_the_projects_receivers_hear_of_one_migration(project):
    project.write({**FILES, **{f"test_{n}.py": HEAD + OWN_MODEL for n in range(3)}})
    assert project.run("-j", 1).code == 0
    assert (project.root / "migrated").read_text() == "."
