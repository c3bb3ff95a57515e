"""Every failure that a user can meet, each with one exit code and one gRPC status."""

from importlib.util import find_spec
from typing import ClassVar

from epaup.secrecy import hide_secrets, secret_in


class EpaupError(Exception):
    """`message` says what was expected and found; `hint` says what to do next.

    Either may quote what the user gave, since any secret in it is hidden here.
    """

    exit_code: ClassVar[int] = 1
    status: ClassVar[str] = "INTERNAL"

    def __init__(self, message: str, hint: str = "") -> None:
        self.message = hide_secrets(message)
        self.hint = hide_secrets(hint)
        super().__init__(self.message, self.hint)

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message

    @property
    def line(self) -> str:
        """The same on one line, for a log or a report."""
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InputError(EpaupError):
    """A file, name or option is wrong, or past a limit."""

    exit_code, status = 2, "INVALID_ARGUMENT"


class NotFoundError(EpaupError):
    """No such name, version, record or blob."""

    exit_code, status = 3, "NOT_FOUND"


class UnavailableError(EpaupError):
    """A passing fault, worth retrying: a server is down or a disk is full."""

    exit_code, status = 4, "UNAVAILABLE"


class TokenError(EpaupError):
    """The token is missing, unknown or revoked."""

    exit_code, status = 5, "UNAUTHENTICATED"


class ScopeError(EpaupError):
    """The token's role or names do not cover the call."""

    exit_code, status = 6, "PERMISSION_DENIED"


class TrustError(EpaupError):
    """A signed statement breaks the trust rules."""

    exit_code, status = 7, "FAILED_PRECONDITION"


class CorruptError(EpaupError):
    """Bytes differ from the digest that was signed for them."""

    exit_code, status = 8, "DATA_LOSS"


class ConflictError(EpaupError):
    """Someone else got there first: another head, or another owner of a folder."""

    exit_code, status = 9, "ABORTED"


class RefusedError(EpaupError):
    """A receiver or its engine will not run a release, and retrying cannot help."""

    exit_code, status = 10, "OUT_OF_RANGE"


class WaitError(EpaupError):
    """What was waited for did not happen in time."""

    exit_code, status = 11, "DEADLINE_EXCEEDED"


class GoneError(NotFoundError):
    """The version has been replaced, so waiting for it cannot help."""


class BaseMismatchError(RefusedError):
    """The adapter was trained on another model than the one at hand."""


BY_STATUS = {kind.status: kind for kind in EpaupError.__subclasses__()}

_EXTRAS = {
    "torch": ["torch"],
    "peft": ["torch", "transformers", "peft"],
    "gguf": ["gguf"],
    "postgres": ["psycopg"],
}


def require_extra(extra: str, purpose: str) -> None:
    """Fail with the install command unless an extra's packages are present."""
    missing = [module for module in _EXTRAS[extra] if find_spec(module) is None]
    if missing:
        raise InputError(
            f"{purpose} needs {', '.join(missing)}, which this environment lacks",
            f"run `pip install '.[{extra}]'` in epaup's source folder",
        )


def refuse_secret(text: str, wanted: str) -> str:
    """For text that others would see: a folder's name, or what is signed or reported."""
    if kind := secret_in(text):
        raise InputError(
            f"{kind} was given where {wanted} belongs",
            "check the arguments and the EPAUP_ variables; a key is given as its file's path",
        )
    return text


def explain(error: Exception) -> EpaupError:
    """Give any failure the shape of our own."""
    if isinstance(error, EpaupError):
        return error
    if not isinstance(error, OSError):
        return EpaupError(f"{type(error).__name__}: {error}")
    place = f"{error.filename}: " if error.filename else ""
    return UnavailableError(
        f"{place}{error.strerror or error}", "check the path, its permissions and the free space"
    )
