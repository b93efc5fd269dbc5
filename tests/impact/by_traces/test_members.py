"""Changes to a class that every job builds, which select only those that can notice them."""

import pytest
from selecting import certain, check, recorded, selector, short

BUILDS = "from shop import Cart\ncart = Cart()"
FILES = {
    "shop.py": """
        import abc

        class Priced(abc.ABC):
            @abc.abstractmethod
            def price(self): ...

        class Cart(Priced):
            limit = 3
            unread = 1

            def __init__(self, size=0):
                self.size = size

            def price(self): ...

            def is_full(self, spare=0):
                return self.size + spare >= self.limit

            def handle(self, kind):
                return getattr(self, f"on_{kind}", None)

        def place():
            return 1
    """,
    "tests/conftest.py": "import pytest\nfrom shop import place\nHOME = place.__code__.co_filename\n",
    "tests/fixtures.py": "import pytest\n\n@pytest.fixture(autouse=True)\ndef strict(): ...\n\ndef helper(): ...\n",
    "tests/test_full.py": check(BUILDS, "not Cart().is_full()"),
    "tests/test_probe.py": check(BUILDS, "not hasattr(Cart(), 'clear_all')"),
    "tests/test_handle.py": check(BUILDS, "not Cart().handle('sale')"),
    "tests/test_listing.py": check(BUILDS, "dir(Cart())"),
    "tests/test_refused.py": f"{BUILDS}\nimport pytest\ndef test_it(): pytest.raises(TypeError, Cart().is_full, 1, 2)",
    "tests/test_place.py": check(f"{BUILDS}\nimport shop, fixtures", "shop.place()"),
    "tests/test_other.py": check(BUILDS, "Cart().size == 0"),
}
ALL = {short(name) for name in FILES if "/test_" in name}


def member(text):
    return {"shop.py": ("    limit = 3", f"    limit = 3\n    {text}")}


def imported(text):
    return {"tests/conftest.py": ("HOME", f"{text}\nHOME")}


CHANGES = {
    "a new method": (member("def unheard_of(self): ..."), {"listing"}),
    "one that a test asks for": (member("def clear_all(self): ..."), {"listing", "probe"}),
    "one whose name is built": (member("def on_sale(self): ..."), {"listing", "handle"}),
    "one that Python calls": (member("def __len__(self): ..."), ALL),
    "one that builtins look for": (member("def keys(self): ..."), ALL),
    "an abstract one": (member("@abc.abstractmethod\n    def tax(self): ..."), ALL),
    "the loss of one that is required": ({"shop.py": ("\n\n    def price(self): ...\n", "\n")}, ALL),
    "an attribute": ({"shop.py": ("limit = 3", "limit = 4")}, {"listing", "full"}),
    "one that only a library can be reading": ({"shop.py": ("unread = 1", "unread = 2")}, ALL),
    "a signature": ({"shop.py": ("spare=0", "spare=0, more=0")}, {"full", "refused", "listing"}),
    "a function whose file name is read": ({"shop.py": ("return 1", "return 2")}, {"place"}),
    "an import in a conftest": (imported("import os\nfrom shop import Cart"), set()),
    "the import of a fixture there": (imported("from fixtures import strict"), ALL),
}


@pytest.fixture(scope="module")
def select(tmp_path_factory):
    return selector(recorded(tmp_path_factory.mktemp("members") / "project", FILES))


@pytest.mark.parametrize("name", CHANGES)
def test_it_selects_those_who_can_notice(select, name):
    changes, expected = CHANGES[name]
    reasons = select(changes)
    assert certain(reasons) == expected, reasons
