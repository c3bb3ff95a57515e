"""HTTP to one engine: short calls that manage it, and the relay of clients' requests."""

from typing import Any

from epaup.errors import UnavailableError
from epaup.transport.inference.client import InferenceClient, Response, complaint


class Upstream(InferenceClient):
    key_hint = "set EPAUP_ENGINE_API_KEY to its --api-key; SGLang needs it as --admin-api-key"

    def call(self, path: str, body: Any = None, *, timeout: float) -> Response:
        """GET, or POST a body. Raises UnavailableError for what is no fault of the request."""
        response = self.ask_blocking(path, body, timeout=timeout)
        if response.status_code in (408, 429, 502, 503, 504):
            raise UnavailableError(f"{self.title} is not ready: {complaint(response)}", "wait")
        return response

    def check_answer(self, status: int, content: bytes, label: str) -> None:
        # The engine's name for a version is its label, a dash and a hash.
        if status in (400, 404) and "@" in label and f"{label}-".encode() in content:
            raise UnavailableError(
                f"{self.title} has lost {label}, as after a restart",
                "try again in a few seconds, when it has been loaded anew",
            )
