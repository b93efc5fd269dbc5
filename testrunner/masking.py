"""Hiding the values of secret-looking environment variables in whatever a test reports."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from testrunner.model import CaseResult

_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|APIKEY|WEBHOOK|(^|_)(TOKEN|KEY|KEY_ID|PASS|AUTH|PAT|JWT|DSN)(_?\d*$|_ID$)",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_OUR_OWN = ("TESTRUNNER_HISTORY_KEY",)
_SHORTEST = 6  # shorter values, such as 1 or true, are settings and would blank out ordinary text


class Masker:
    def __init__(self, environ: Mapping[str, str]) -> None:
        values = [v for name, v in environ.items() if _SECRET_NAME.search(name) and name not in _OUR_OWN]
        values += [password for value in environ.values() for password in _URL_PASSWORD.findall(value)]
        forms = {form for value in values for form in (value, repr(value)[1:-1], *value.splitlines())}
        self._secrets = sorted(
            (form for form in forms if len(form.strip()) >= _SHORTEST), key=len, reverse=True
        )

    def text(self, text: str) -> str:
        for secret in self._secrets if text else ():
            text = text.replace(secret, "***")
            if "..." in text:
                text = _mask_shortened(text, secret)
        return text

    def case_id(self, case: str) -> str:
        name, bracket, parameters = case.partition("[")
        return name + bracket + self.text(parameters)

    def case(self, case: CaseResult) -> CaseResult:
        if not self._secrets:
            return case
        return replace(
            case,
            id=self.case_id(case.id),
            reason=self.text(case.reason),
            detail=self.text(case.detail),
            output=self.text(case.output),
            ranks=tuple(
                replace(r, detail=self.text(r.detail), output=self.text(r.output)) for r in case.ranks
            ),
            earlier=tuple(map(self.case, case.earlier)),
        )


def _mask_shortened(text: str, secret: str) -> str:
    """pytest shortens long values to `head...tail`."""
    if secret[:_SHORTEST] not in text and secret[-_SHORTEST:] not in text:
        return text
    for size in range(min(len(secret), 240) - 1, _SHORTEST - 1, -1):
        text = text.replace(f"{secret[:size]}...", "***...").replace(f"...{secret[-size:]}", "...***")
    return text
