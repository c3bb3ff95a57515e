"""Keeping secrets out of errors and logs.

A secret ends up in a message when it is given in the wrong place, so the code that quotes it cannot
know that it is one. It is known by its form instead, at the two ways out: every `EpaupError`, and
all that a command writes to standard error.
"""

import os
import re
from pathlib import Path

_HIDDEN = "[hidden]"
_VARIABLES = (
    "EPAUP_API_KEY",
    "EPAUP_ENGINE_API_KEY",
    "EPAUP_SAMPLER_API_KEY",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "HF_TOKEN",
    "PGPASSWORD",
)
_SHORTEST_VALUE = 10  # Or the password "postgres" would be struck from every URL.

# Base64, which may have been wrapped, joined, escaped or cut short.
_BASE64_LINES = r"(?:(?:\s|\\+[nr])*[\w+/=-]{16,})+(?:(?:\n|\\+n)[\w+/=-]+)?"
# PEM's header, how a P-256 key begins without it, and the header as Kubernetes encodes it.
_KEY_STARTS = "PRIVATE KEY-+|MIGHAgEA|MHcCAQEE|LS0tLS1CRUdJ"
_LOGIN = r"\w:/{1,2}[\w.%+-]*:(?!(?:[0-9]{1,5}|PORT)(?![\w@]))(?!\s)"  # As far as "://user:".
_SURE_FORMS = {
    "a private key": re.compile(rf"(?:{_KEY_STARTS})(?P<secret>{_BASE64_LINES})"),
    "an invite": re.compile(rf"epaup1_(?P<secret>{_BASE64_LINES})"),
    "a password": re.compile(rf"""{_LOGIN}(?P<secret>[^"\n@]{{0,200}}(?:@[^\s"]*)?)@"""),
}
_LIKELY_FORMS = (
    re.compile(rf"""{_LOGIN}(?P<secret>[^\s"'\\@]++)(?!@)"""),  # It was cut short.
    # A login with no scheme, or a mistyped one. What follows the @ is a host, and no version.
    re.compile(r"""(?<!\S)(?>[^\s"]*?:(?!//))(?P<secret>[^\s"]+)@(?=[A-Za-z\[]|[0-9]+\.[0-9])"""),
    re.compile(r"://(?P<secret>[^\s/@]{16,})@"),
    re.compile(r"""(?i)(?:password|[?&][\w-]{0,20}(?:key|token|secret|sig))\w{0,9}=(?P<secret>[^\s"\\]+)"""),
    re.compile(r"\b(?:hf_|sk-)(?P<secret>(?=[\w-]{0,30}[0-9A-Z])[\w-]{16,})"),
    # A key in hex. A folder or a version may be named so too, and a commit has 40 digits.
    re.compile(r"(?<![\w-])[0-9a-f]{4}(?P<secret>[0-9a-f]{20,35})(?![\w@/-])"),
    re.compile(r"(?<![\w/-])[0-9a-f]{8}(?P<secret>[0-9a-f]{33,})(?![\w@/-])"),
)  # fmt: skip
_LONG_WORDS = (re.compile(r"[\w+/=-]{40,}"), re.compile(r"[\w+=-]{24,}"))


def hide_secrets(text: str) -> str:
    for variable in _VARIABLES:
        value = os.environ.get(variable, "").strip()
        if len(value) >= _SHORTEST_VALUE:
            text = text.replace(value, _HIDDEN)
    for form in (*_SURE_FORMS.values(), *_LIKELY_FORMS):
        text = form.sub(_without_secret, text)
    for word in _LONG_WORDS:
        text = word.sub(lambda found: _HIDDEN if _is_random(found[0]) else found[0], text)
    return text


def secret_in(text: str) -> str | None:
    """What kind of secret the text holds, if its form leaves no doubt."""
    return next((kind for kind, form in _SURE_FORMS.items() if form.search(text)), None)


def name_of_secret_file(path: Path) -> str:
    """What to call a file of secrets that cannot be read. Its "name" may be the secret itself."""
    has_suffix = re.fullmatch(r"\.[a-z]{1,5}", path.suffix)
    is_in_a_folder = len(path.parts) > 1 and os.path.isdir(path.parent)  # noqa: PTH112 (never raises)
    return str(path) if has_suffix or is_in_a_folder else "the path given"


def _without_secret(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return found.string[found.start() : start] + _HIDDEN + found.string[end : found.end()]


def _is_random(word: str) -> bool:
    """Base64 has as many capitals as small letters, and mixes them as no name does."""
    capitals, small = sum(map(str.isupper, word)), sum(map(str.islower, word))
    is_mixed = len(re.findall("[a-z][A-Z]", word)) >= 3
    return is_mixed and 2 * capitals >= small and bool(re.search("[A-Za-z0-9]{14}", word))
