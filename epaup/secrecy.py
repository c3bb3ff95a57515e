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

# Base64, which may have been wrapped, joined, escaped or cut short.
_BASE64_LINES = r"(?:(?:\s|\\+[nr])*[\w+/=-]{16,})+(?:(?:\n|\\+n)[\w+/=-]+)?"
# PEM's header, how a P-256 key begins without it, and the header as Kubernetes encodes it.
_KEY_STARTS = "PRIVATE KEY-+|MIGHAgEA|MHcCAQEE|LS0tLS1CRUdJ"
_LOGIN = r"\w:/{1,2}[\w.%+-]*:(?!(?:[0-9]{1,5}|PORT)(?![\w@]))(?!\s)"  # As far as "://user:".
# Each is compiled at its first use, so that a command that does not fail never pays for it.
_SURE_FORMS = {
    "a private key": rf"(?:{_KEY_STARTS})(?P<secret>{_BASE64_LINES})",
    "an invite": rf"epaup1_(?P<secret>{_BASE64_LINES})",
    "a password": rf"""{_LOGIN}(?P<secret>[^"\n@]{{0,200}}(?:@[^\s"]*)?)@""",
}
_LIKELY_FORMS = (
    rf"""{_LOGIN}(?P<secret>[^\s"'\\@]++)(?!@)""",  # It was cut short.
    # A login with no scheme, or a mistyped one. What follows the @ is a host, and no version.
    r"""(?<!\S)(?>[^\s"]*?:(?!//))(?P<secret>[^\s"]+)@(?!sha256:)(?=[A-Za-z\[]|[0-9]+\.[0-9])""",
    r"://(?P<secret>[^\s/@]{16,})@",
    r"""(?i)(?:password|[?&][\w-]{0,20}(?:key|token|secret|sig))\w{0,9}=(?P<secret>[^\s"\\]+)""",
    r"\b(?:hf_|sk-)(?P<secret>[\w-]{0,20}[A-Za-z0-9]{16}[\w-]*)",
    # A key in hex. A folder or a version may be named so too, and a commit has 40 digits.
    r"(?<![\w-])[0-9a-f]{4}(?P<secret>[0-9a-f]{20,35})(?![\w@/-])",
    r"(?<![\w/-])(?<!sha256:)[0-9a-f]{8}(?P<secret>[0-9a-f]{33,})(?![\w@/-])",
)
_LONG_WORDS = (r"[\w+/=-]{40,}", r"[\w+=-]{24,}")
# A value such as "postgres" or "1" cannot be struck from every sentence, only where it is quoted.
_ORDINARY = r"[A-Za-z]{,9}|[0-9]{,9}|.{,5}"


def hide_secrets(text: str) -> str:
    for variable in _VARIABLES:
        if value := os.environ.get(variable, "").strip():
            quote = "'" if re.fullmatch(_ORDINARY, value) else ""
            text = text.replace(quote + value + quote, _HIDDEN)
    for form in (*_SURE_FORMS.values(), *_LIKELY_FORMS):
        text = re.sub(form, _without_secret, text)
    for word in _LONG_WORDS:
        text = re.sub(word, lambda found: _HIDDEN if _is_random(found[0]) else found[0], text)
    return text


def secret_in(text: str) -> str | None:
    """What kind of secret the text holds, if its form leaves no doubt."""
    return next((kind for kind, form in _SURE_FORMS.items() if re.search(form, text)), None)


def name_of_secret_file(path: Path) -> str:
    """What to call a file of secrets that cannot be read. Its "name" may be the secret itself."""
    has_suffix = path.suffix in (".pem", ".key", ".txt", ".invite")
    is_in_a_folder = len(path.parts) > 1 and os.path.isdir(path.parent)  # noqa: PTH112 (never raises)
    return str(path) if has_suffix or is_in_a_folder else "the path given"


def _without_secret(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return found.string[found.start() : start] + _HIDDEN + found.string[end : found.end()]


def _is_random(word: str) -> bool:
    """A name is made of words, acronyms and numbers. In base64 those are under 2 characters long."""
    unbroken = "".join(re.findall("[A-Za-z0-9]{8,}", word))
    pieces = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", unbroken)
    rarer_case = min(sum(map(str.isupper, unbroken)), sum(map(str.islower, unbroken)))
    is_mixed = 6 * rarer_case > len(unbroken)  # Unlike a path that holds a digest.
    return is_mixed and 14 <= len(unbroken) < 2.6 * len(pieces)
