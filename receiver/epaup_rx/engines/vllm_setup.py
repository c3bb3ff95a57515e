"""What a vLLM server says of how it was started, and whether epaup's plugin runs in it."""

import json
import logging
import re
from dataclasses import dataclass

import msgspec

from epaup.errors import UnavailableError
from epaup_rx.engines.checks.questions import ABOUT_TEXT, ask_server
from epaup_rx.engines.remote import ASK_SECONDS, LOAD_SECONDS
from epaup_rx.engines.upstream import Upstream
from epaup_rx.engines.vllm_families import Version, read_version
from epaup_rx.vllm_plugin.protocol import PROTOCOL, SETTINGS_ROUTE, Greeting, Settings

log = logging.getLogger("epaup.engine")


@dataclass(frozen=True)
class Setup:
    version: Version | None
    """None if it does not say."""
    settings: Settings
    plugin_problem: str
    """Why the plugin cannot be used. Empty if it can."""
    fuses_gate_and_up: bool = False
    """As the plugin says."""


def read_setup(server: Upstream) -> Setup:
    said = _ask(server, SETTINGS_ROUTE)
    # A proxy may pass on only the routes under /v1.
    found = re.search(r'"version":\s*"([^"]+)', said + _ask(server, "/version"))
    version = read_version(found[1]) if found else None
    if not said:
        problem = "no plugin: pip install epaup beside vLLM"
        return Setup(version, _developer_settings(server), problem)
    try:
        greeting = msgspec.json.decode(said, type=Greeting)
    except msgspec.DecodeError:
        greeting = None
    if greeting is None or greeting.protocol != PROTOCOL:
        problem = "its answer is not understood; install the same epaup beside vLLM as here"
    elif greeting.problem:
        problem = greeting.problem
    else:
        return Setup(version, greeting, "", greeting.fuses_gate_and_up)
    log.warning("epaup's plugin in %s stands down: %s", server.title, problem)
    return Setup(version, _developer_settings(server), f"the plugin stands down: {problem}")


def read_parallelism(server: Upstream, base: str) -> dict[str, int] | None:
    """Such as {"tp": 2, "ep": 1}, from an answer's fingerprint, vllm-0.32.0-tp2-ep-1a2b3c4d."""
    answer = ask_server(server, base, ABOUT_TEXT, LOAD_SECONDS).text
    found = re.search(r'"system_fingerprint":\s*"(vllm-[^"]+)', answer)
    if not found:
        return None
    return {kind: int(size or 1) for kind, size in re.findall(r"-([a-z]p)(\d*)(?=-)", found[1])}


def _developer_settings(server: Upstream) -> Settings:
    """Without the plugin, vLLM tells these only in its developer mode."""
    said = _ask(server, "/server_info?config_format=json")
    try:
        return msgspec.convert(json.loads(said)["vllm_config"], Settings)
    except (ValueError, LookupError, TypeError, msgspec.MsgspecError) as error:
        log.debug("%s does not tell its settings: %r", server.title, error)
        return Settings()


def _ask(server: Upstream, route: str) -> str:
    """Empty if the server has no such route, or a proxy before it passes only those that it knows."""
    try:
        # The plugin's workers answer between two steps, and a first step can take long.
        response = server.call(route, timeout=LOAD_SECONDS)
    except UnavailableError as error:
        if re.search("is not ready|timed out", error.message):
            raise
        server.call("/v1/models", timeout=ASK_SECONDS)  # Raises if the server itself is away.
        return ""
    return "" if response.status_code == 404 else response.text
