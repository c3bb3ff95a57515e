"""Who may call, and which names each caller may use."""

import hashlib
import ipaddress
import logging
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from epaup.errors import InputError, ScopeError, TokenError
from epaup.names import is_name, matches, split_address
from epaup.secrecy import hide_secrets, name_of_secret_file
from epaup.system import disk
from epaup.transport.http import bind

log = logging.getLogger("epaup.access")

_COMMENT = re.compile(r"(^|\s)#.*")
_SHORTEST_KEY = 16
# What quotes a key, turns its line off, or parts it from its names in some other format.
_MARKED_KEY = re.compile(r"""(//|--|[;!"'`<(\[{]).*|.*[:;"'`*]""")
_WORDS = re.compile(r"[a-z]+([._-][a-z]+)+")
_KEY_LIKE = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")
_LONG_NAME = re.compile(r"\b[a-z]{5,}(?:[0-9]{1,4}[a-z]*){1,2}\b")  # Such as customersupportv2.
_BASE_NAME = re.compile(r"(\w+://|[.~]*/)?[\w.][\w.+:-]*(/[\w.+:-]+)*/?(?<!:)")
_NEGATIONS = {"not", "no", "never", "except", "but", "without", "excluding", "deny", "was", "from"}


@dataclass(frozen=True)
class Caller:
    patterns: tuple[str, ...] = ("*",)
    tenant: bytes = b""
    """The digest of its key."""

    @property
    def sees_all(self) -> bool:
        return "*" in self.patterns

    def may_use(self, name: str) -> bool:
        return matches(self.patterns, name)

    def check(self, model: str) -> None:
        """The refusal is the same whether or not the name exists."""
        if not self.may_use(model.partition("@")[0]):
            raise ScopeError(f"this API key may not use {model!r:.80}", "GET /v1/models")


class Access:
    """`api_key` may use every name. With no key and no file, only this machine is answered."""

    def __init__(self, api_key: str | None = None, keys_file: Path | None = None) -> None:
        key = (api_key or "").strip()
        self._key_digest = _digest(key.encode()) if key else None
        self._keys_file = _KeysFile(keys_file) if keys_file else None

    @property
    def has_keys(self) -> bool:
        return bool(self._key_digest or self._keys_file)

    def bind(self, listen: str) -> socket.socket:
        """The listening socket, which without keys must be on loopback."""
        if self.has_keys:
            return bind(listen)
        if _is_loopback(split_address(listen)[0]):
            listener = bind(listen)
            # A machine can give "localhost" another meaning.
            if _is_loopback(listener.getsockname()[0]):
                return listener
            listener.close()
        raise InputError(
            f"{listen} can be reached from other machines, and there is no API key",
            "set EPAUP_API_KEY, or listen on 127.0.0.1",
        )

    def admit(self, headers: Mapping[str, str]) -> Caller:
        if not self.has_keys:
            _check_is_local_program(headers)
            return Caller()
        # Digests are compared, so the time that it takes tells nothing of a key.
        digest = _digest(_presented_key(headers))
        if digest == self._key_digest:
            return Caller()
        caller = self._keys_file.callers().get(digest) if self._keys_file else None
        if caller is None:
            raise TokenError("the API key is missing or wrong", "send it as a bearer token")
        return caller


class _KeysFile:
    """Lines of `KEY PATTERN...`, read again when the file changes.

    A fault stops a server from starting. Later it only shuts out the keys that it touches, so
    that a mistake in one line cannot undo the removal of another.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: disk.Stamp | None = None
        self._callers: dict[bytes, Caller] = {}
        faults = self._read_if_changed()
        if faults:
            raise InputError(faults[0], "write a line of KEY PATTERN... for each key")

    def callers(self) -> dict[bytes, Caller]:
        stamp = self._stamp
        faults = self._read_if_changed()
        if self._stamp != stamp:
            log.info("%s now gives %d API keys", self._path, len(self._callers))
            for fault in faults:
                log.warning("%s", fault)
        return self._callers

    def _read_if_changed(self) -> list[str]:
        try:
            stamp = disk.stamp(self._path)
            if stamp == self._stamp:
                return []
            text = self._path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            self._stamp = None
            self._callers = {}
            return [
                f"cannot read API keys from {name_of_secret_file(self._path)}: {error.strerror}"
            ]
        self._stamp = stamp
        self._callers = {}
        faults = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                self._add(_COMMENT.sub("", line))
            except InputError as error:
                faults.append(f"{self._path}, line {number}: {error.message}")
        return faults

    def _add(self, line: str) -> None:
        """No message quotes the line, any word of which may be a secret."""
        words = line.replace(",", " ").split()
        if not words:
            return
        key, *patterns = words
        _check_key(key)
        _check_patterns(patterns)
        if _WORDS.fullmatch(key) and (line[0].isspace() or _may_be_key(patterns[0])):
            raise InputError("it seems to begin with a name, and not with a key")
        digest = _digest(key.encode())
        earlier = self._callers.get(digest, Caller(()))
        self._callers[digest] = Caller((*earlier.patterns, *patterns), digest)


def _check_key(key: str) -> None:
    if "\0" in key or "\ufffd" in key:
        raise InputError("the file is not UTF-8 text")
    if len(key) < _SHORTEST_KEY or not (key.isascii() and key.isprintable()):
        raise InputError(f"it must begin with a key of {_SHORTEST_KEY} or more ASCII characters")
    if _MARKED_KEY.fullmatch(key):
        raise InputError("the key has quotes or punctuation around it, and only # begins a comment")


def _check_patterns(patterns: list[str]) -> None:
    """Every word grants something, so a line that could be read in another way is refused."""
    if not patterns:
        raise InputError("the key is followed by no name, such as team-a-* or *")
    if "*" in patterns and len(patterns) > 1:
        raise InputError("* grants every name, so it must stand alone, and there are no exceptions")
    for number, pattern in enumerate(patterns, 2):
        name = pattern.removesuffix("*")
        may_be_base = "/" in name or (name == pattern and name.isascii())
        if name and not (is_name(name) or (may_be_base and _BASE_NAME.fullmatch(name))):
            raise InputError(
                f"word {number} is not a name, or the start of one and *. A comment begins with ' #'"
            )
        if number <= len(patterns) and (name.lower() in _NEGATIONS or _may_be_key(name)):
            raise InputError(
                f"word {number} seems to begin a remark or another key's line. "
                "If it is a name, put it last on a line"
            )


def _may_be_key(word: str) -> bool:
    is_path = word.startswith(("/", "."))
    is_key_like = _KEY_LIKE.search(_LONG_NAME.sub("", word))
    return not is_path and bool(is_key_like or hide_secrets(word) != word)


def _presented_key(headers: Mapping[str, str]) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = headers.get("x-api-key", "")  # As Anthropic's clients send it.
    return token.strip().encode(errors="surrogateescape")


def _check_is_local_program(headers: Mapping[str, str]) -> None:
    """Any web page can post to loopback, and read the answer if it points its own name there."""
    host = re.sub(r":[0-9]*$", "", headers.get("host", "localhost"))
    # No page has the address 0.0.0.0, by which clients such as TRL reach this machine.
    if "origin" in headers or not (_is_loopback(host) or host in ("0.0.0.0", "[::]")):
        raise ScopeError(
            "with no API key, web pages and other host names are not answered",
            "set EPAUP_API_KEY, and send it with each request",
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
