"""Which values are secrets, and the placeholders that stand for them in case ids.

A secret in the parameters of an id becomes the name of its variable, as in `test_login[${API_TOKEN}]`. So two
secrets still give two ids, an id survives a new token, and nothing that is derived from the value is kept.
The runner and the test processes share this file, because both must spell an id the same way.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from urllib.parse import quote, quote_plus, unquote

SHORTEST = 6  # shorter values, such as 1 or true, are settings and would blank out ordinary text
ANNOUNCED = "secrets"  # a file in the scratch folder; each line has a name and a value that a test set
PLACEHOLDER = re.compile(r"\$\{(\w+)\}")

Secrets = dict[str, str]  # the name for each value

_SURE_NAME = re.compile(r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|APIKEY|WEBHOOK")
_LIKELY_NAME = re.compile(
    r"(TOKEN|(ACCESS|ACCOUNT|PRIVATE)KEY|(API|ACCESS|PRIVATE)_KEYS|(API|ACCESS|AUTH|GH|GITHUB|HF)_TOKENS|_PWD?"
    r"|(^|_)(KEY|(DB|PG|SSH|SMTP)?PASS|AUTH|AUTHORIZATION|CREDS|PAT|JWT|DSN))\d*(_|$)"
)
# Names such as SSH_AUTH_SOCK and CACHE_KEY_PREFIX hold a setting that concerns a secret.
_SETTING_NAME = re.compile(
    r"^TESTRUNNER_HISTORY_KEY$|_(FILE|PATH|DIR|SOCK|URL|URI|HOST|DOMAIN|ENDPOINT|REGION|NAME|USER|USERNAME|TYPE"
    r"|MODE|MODEL|METHOD|BACKEND|PROVIDER|PREFIX|HEADER|ENABLED|COUNT|LIMIT|SIZE|LENGTH|TTL|TIMEOUT)$"
)
# A URL's password, or a token that takes the place of its user.
_IN_URL = re.compile(r"://(?:[^/\s:@]*:([^/\s]+)|([^/\s:@]{20,}))@")
_IN_HEADER = re.compile(r"(?i)(?:\bBearer|Authorization: *\w+|(?:Key|Token):) +(?=\S*\d)([\w.~+/=-]{8,})")
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?=([\w-]+)=("[^"]*"|'[^']*'|[^\s;&]+))""")
_IN_DOTENV = re.compile(r"""(?m)^[ \t]*(?:export +)?(\w+) *= *(?:"([^"]*)"|'([^']*)'|(\S*))""")
# A masked part of an id: a placeholder, or the *** that stored ids may have instead.
_UNKNOWN_PART = re.compile(r"\$\{\w+\}|\*\*\*")


def find(variables: Mapping[str, str], arguments: Sequence[str] = ()) -> Secrets:
    """Return each secret value with its name. If several variables share it, the alphabetical first wins."""
    pairs = sorted(variables.items())
    found: Secrets = {}
    for name, value in [*pairs, *options(variables.get("PYTEST_ADDOPTS", "").split()), *options(arguments)]:
        for secret in held_by(name, value):
            found.setdefault(secret, _as_variable(name))
    return found


def in_dotenv(root: str) -> dict[str, str]:
    """The variables in the project's `.env`, which libraries such as pydantic-settings read without setting them."""
    path = os.path.join(root, ".env")
    with suppress(OSError):
        if os.path.isfile(path):  # a password manager may have put a pipe there
            with open(path, encoding="utf-8-sig", errors="replace") as stream:
                return {name: "".join(value) for name, *value in _IN_DOTENV.findall(stream.read())}
    return {}


def held_by(name: str, value: str) -> list[str]:
    """The secrets in one variable or option: its whole value, or a part of a URL, header or connection string."""
    if len(value) < SHORTEST:
        return []
    found = [value] if looks_secret(name) else []
    if "://" in value:
        passwords = [password or token for password, token in _IN_URL.findall(value)]
        found += [*passwords, *map(unquote, passwords)]
    found += _IN_HEADER.findall(value)
    if "=" in value:
        found += [
            inner.strip("\"'")
            for key, inner in _ASSIGNMENT.findall(value)
            if looks_secret(key) or key.upper() == "PWD"
        ]
    return [secret for secret in found if len(secret.strip()) >= SHORTEST]


def options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The name and value of `--name=value` and of `--name value`. Any other argument may still be a URL."""
    for before, argument in pairwise(["", *arguments]):
        if argument.startswith("--"):
            name, _, value = argument.partition("=")
            yield name, value
        elif before.startswith("--") and "=" not in before and not before.startswith("--no-"):
            yield before, argument.strip("\"'")
        else:
            yield "ARGUMENT", argument


def _as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name.lstrip("-"))


def looks_secret(name: str) -> bool:
    name = name.lstrip("-").replace("-", "_").upper()
    return bool(_SURE_NAME.search(name) or (_LIKELY_NAME.search(name) and not _SETTING_NAME.search(name)))


def spellings(secret: str) -> set[str]:
    """A secret as it is, in Python's and JSON's quoting, in a URL, and line by line."""
    data = secret.encode("utf-8", "backslashreplace")
    quoted = (repr(secret)[1:-1], repr(data)[2:-1], json.dumps(secret)[1:-1])
    in_pytest_ids = secret.encode("unicode_escape").decode()
    in_urls = (quote(data), quote(data, safe=""), quote_plus(data))
    every = (secret, *quoted, in_pytest_ids, *in_urls, *map(str.strip, secret.splitlines()))
    return {spelling for spelling in every if len(spelling) >= SHORTEST}


def with_placeholders(texts: Sequence[str], secrets: Secrets) -> list[str]:
    everything = "\0".join(texts)
    names = {
        spelling: name
        for secret, name in reversed(secrets.items())
        for spelling in spellings(secret)
        if spelling in everything
    }
    if not names:
        return list(texts)
    longest_first = sorted(names, key=len, reverse=True)
    # Matching placeholders too keeps a second pass from changing them.
    pattern = re.compile("|".join([PLACEHOLDER.pattern, *map(re.escape, longest_first)]))
    return [
        pattern.sub(lambda match: f"${{{names[match[0]]}}}" if match[0] in names else match[0], text)
        for text in texts
    ]


def hide_in_ids(ids: Iterable[str], secrets: Secrets) -> list[str]:
    """Replace secrets with placeholders in the ids' parameters. File and function names are not secret."""
    if not secrets:
        return list(ids)
    parts = [_split(case) for case in ids]
    hidden = with_placeholders([parameters for _, parameters in parts], secrets)
    return [name + parameters for (name, _), parameters in zip(parts, hidden, strict=True)]


def may_be_same(one: str, other: str) -> bool:
    """Whether two ids could name one case, if some secret was set when only one of them was made."""
    if _split(one)[0] != _split(other)[0]:
        return False
    return any(
        re.fullmatch(".+".join(map(re.escape, _UNKNOWN_PART.split(pattern))), text, re.DOTALL)
        for pattern, text in ((one, other), (other, one))
    )


def has_placeholder(case: str) -> bool:
    return bool(_UNKNOWN_PART.search(case))


def _split(case: str) -> tuple[str, str]:
    """Split `a.py::test[x]` into `a.py::test` and `[x]`. A bracket in the file's path does not count."""
    start = case.find("[", max(0, case.find("::")))
    return (
        (case, "")
        if start < 0 or ("::" not in case and not case.endswith("]"))
        else (case[:start], case[start:])
    )
