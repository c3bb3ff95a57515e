"""What a vLLM server says of how it was started, and whether epaup's plugin runs in it."""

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
    version: Version
    settings: Settings
    plugin_problem: str
    """Why the plugin cannot be used. Empty if it can."""
    fuses_gate_and_up: bool = False
    """As the plugin says."""


def read_setup(server: Upstream) -> Setup:
    said = server.call("/version", timeout=ASK_SECONDS)
    found = re.search(r'"version":\s*"([^"]*)', said.text)
    version = read_version(found[1] if found else "")
    # Its workers answer this between two steps, and a first step can take long.
    response = server.call(SETTINGS_ROUTE, timeout=LOAD_SECONDS)
    if response.status_code == 404:
        problem = "no plugin: pip install epaup beside vLLM"
        return Setup(version, _developer_settings(server), problem)
    try:
        greeting = msgspec.json.decode(response.content, type=Greeting)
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


def has_one_worker(server: Upstream, base: str) -> bool:
    """An answer's fingerprint names each kind of parallelism, as in vllm-0.32.0-tp2-1a2b3c4d."""
    answer = ask_server(server, base, ABOUT_TEXT, LOAD_SECONDS).text
    found = re.search(r'"system_fingerprint":\s*"(vllm-[^"]+)', answer)
    return bool(found and not re.search(r"-[a-z]+p\d+-", found[1]))


def _developer_settings(server: Upstream) -> Settings:
    """Without the plugin, vLLM tells these only in its developer mode."""
    try:
        response = server.call("/server_info?config_format=json", timeout=3 * ASK_SECONDS)
        return msgspec.convert(response.json()["vllm_config"], Settings)
    except (UnavailableError, ValueError, LookupError, TypeError, msgspec.MsgspecError) as error:
        log.debug("%s does not tell its settings: %r", server.title, error)
        return Settings()
