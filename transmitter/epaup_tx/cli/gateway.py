import logging
import os
from pathlib import Path

from click import Choice, FloatRange, IntRange, command, option

from epaup.cli.command import become_daemon, invite_option, log_json_option, setting, wait_for_stop
from epaup_tx.cli.options import key_option

log = logging.getLogger("epaup.gateway")

_LOGPROBS_MODES = ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


@command(short_help="Stand in for vLLM beside an RL trainer, before many samplers.")
@option(
    "--name",
    required=True,
    metavar="NAME",
    help="What the trainer's adapter is published as. "
    "With a pattern such as 'run-*', each trainer's URL ends in /runs/NAME.",
)
@setting(
    "--sampler",
    multiple=True,
    required=True,
    metavar="URL",
    help="A receiver's --listen, or a load balancer before many. Repeatable.",
)
@setting(
    "--listen",
    envvar="EPAUP_GATEWAY_LISTEN",
    default="127.0.0.1:8000",
    metavar="HOST:PORT",
    help="The address to give the trainer.",
)
@option(
    "--dtype",
    type=Choice(["bfloat16", "float16", "float32"]),
    help="What the samplers compute in. Adapters are sent in it. Default: as they were saved.",
)
@option("--max-lora-rank", type=IntRange(1), metavar="N", help="As vLLM was started.")
@option("--max-loras", type=IntRange(1), metavar="N", help="As vLLM was started.")
@option(
    "--logprobs-mode", type=Choice(_LOGPROBS_MODES), metavar="MODE", help="As vLLM was started."
)
@option(
    "--timeout",
    type=FloatRange(0, min_open=True),
    default=120,
    metavar="SECONDS",
    help="How long a load or a request waits for samplers that are down or behind.",
)
@key_option
@invite_option
@log_json_option
def gateway(
    name: str,
    sampler: tuple[str, ...],
    listen: str,
    dtype: str | None,
    max_lora_rank: int | None,
    max_loras: int | None,
    logprobs_mode: str | None,
    timeout: float,
    key: Path | None,
    invite: Path | None,
    log_json: bool,
) -> None:
    """Answer a trainer as one vLLM server would. Each adapter that it loads is published, and
    each request goes to a sampler that runs it.

    EPAUP_API_KEY guards --listen, and EPAUP_SAMPLER_API_KEY is sent to the samplers.
    """
    from epaup_tx.gateway.app import Gateway
    from epaup_tx.gateway.facts import EngineFlags
    from epaup_tx.publisher import Publisher

    become_daemon(log_json)
    with Publisher(invite=invite, key=key) as publisher:
        server = Gateway(
            name,
            sampler,
            publisher,
            flags=EngineFlags(dtype, max_lora_rank, max_loras, logprobs_mode),
            timeout=timeout,
            api_key=os.environ.get("EPAUP_API_KEY"),
            sampler_api_key=os.environ.get("EPAUP_SAMPLER_API_KEY"),
        )
        with server.serving(listen) as address:
            log.info("answering on http://%s", address)
            wait_for_stop()
    log.info("stopped")
