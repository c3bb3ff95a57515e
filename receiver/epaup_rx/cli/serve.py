import contextlib
import gc
import logging
import os
from pathlib import Path

from click import FloatRange, command

from epaup.cli.command import (
    PATH,
    become_daemon,
    from_option,
    invite_option,
    log_json_option,
    mirror_option,
    setting,
    wait_for_stop,
)
from epaup_rx.defaults import (
    GRACE_SECONDS,
    KEEP_VERSIONS,
    MAX_LOADED,
    STOP_GRACE_SECONDS,
    VERSION_WAIT_SECONDS,
)

log = logging.getLogger("epaup.receiver")

store_option = setting(
    "--store", type=PATH, metavar="DIR", help="Where releases are kept. Default: in the home."
)


@command(short_help="Follow adapters and keep them live.")
@store_option
@setting(
    "--follow",
    multiple=True,
    metavar="PATTERN",
    help="A name, a prefix and '*', or NAME@V to stay at one version. Repeatable. Default: all.",
)
@setting("--model", metavar="M", help="A base model to run here: a Hub id or folder.")
@setting("--device", metavar="D", help="Where --model runs: cpu, cuda or cuda:N.")
@setting("--engine", metavar="KIND=WHERE", help="vllm=URL, sglang=URL or llama.cpp=BASE.gguf.")
@setting("--engine-path-map", metavar="HERE=THERE", help="Where the engine sees the store.")
@setting(
    "--listen",
    envvar="EPAUP_RX_LISTEN",
    metavar="HOST:PORT",
    help="Serve the engine's inference API, health and metrics.",
)
@setting(
    "--api-keys",
    type=PATH,
    envvar="EPAUP_API_KEYS_FILE",
    metavar="FILE",
    help="Lines of KEY PATTERN..., for --listen. Read again when it changes.",
)
@setting(
    "--metrics",
    envvar="EPAUP_RX_METRICS",
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz here too, with no key.",
)
@setting(
    "--version-wait",
    type=FloatRange(0),
    default=VERSION_WAIT_SECONDS,
    metavar="SECONDS",
    help="How long a request for NAME@V waits for a version that is on its way.",
)
@setting(
    "--stop-grace",
    type=FloatRange(0),
    default=STOP_GRACE_SECONDS,
    metavar="SECONDS",
    help="How long requests under way may take to finish after SIGTERM.",
)
@setting(
    "--keep-versions",
    default=KEEP_VERSIONS,
    metavar="N",
    help="How many of a name's latest versions answer as NAME@V.",
)
@setting("--allow-base-mismatch", is_flag=True, help="Run adapters of another base.")
@setting(
    "--max-loaded", default=MAX_LOADED, metavar="N", help="The most releases in the engine at once."
)
@setting("--disk", metavar="SIZE", help="The most room for the store. Default: what is free.")
@setting(
    "--grace",
    type=FloatRange(0),
    metavar="SECONDS",
    help=f"How long a replaced version stays loaded. Default: {GRACE_SECONDS} with --engine.",
)
@setting("--label", metavar="TEXT", help="What status calls it. Default: the host's name.")
@from_option
@invite_option
@mirror_option
@log_json_option
def serve(
    store: Path | None,
    follow: tuple[str, ...],
    model: str | None,
    device: str | None,
    engine: str | None,
    engine_path_map: str | None,
    listen: str | None,
    api_keys: Path | None,
    metrics: str | None,
    version_wait: float,
    stop_grace: float,
    keep_versions: int,
    allow_base_mismatch: bool,
    max_loaded: int,
    disk: str | None,
    grace: float | None,
    label: str | None,
    from_: str | None,
    invite: Path | None,
    mirror: str | None,
    log_json: bool,
) -> None:
    """Follow adapters and keep them live: in a model, in an engine, or as folders.

    EPAUP_API_KEY guards --listen and may use every name, and EPAUP_ENGINE_API_KEY is sent to the engine.
    """
    from epaup.system.home import find_home, make_home
    from epaup_rx.beside import daemon_store
    from epaup_rx.receiver import Receiver

    become_daemon(log_json)
    ports = None
    if listen or metrics:
        from epaup_rx.front.ports import Ports

        api_key = os.environ.get("EPAUP_API_KEY")
        ports = Ports(listen, metrics, api_key, api_keys, version_wait, stop_grace)
    if store is None:
        make_home(find_home())
    with contextlib.ExitStack() as stack:
        receiver = Receiver(
            model,
            follow or "*",
            engine=engine,
            store=daemon_store(store),
            device=device,
            invite=invite,
            allow_base_mismatch=allow_base_mismatch,
            max_loaded=max_loaded,
            disk=disk,
            keep_versions=keep_versions,
            grace=grace,
            label=label,
            engine_api_key=os.environ.get("EPAUP_ENGINE_API_KEY"),
            engine_path_map=engine_path_map,
            mirror=mirror,
            from_=from_,
        )
        stack.enter_context(receiver)
        log.info("receiver %s keeps its adapters in %s", receiver.id, receiver.store / "adapters")
        if ports:
            stack.enter_context(ports.serving(receiver))
        gc.freeze()  # Or each full collection walks all of torch, and stalls every stream.
        wait_for_stop()
    log.info("stopped")
