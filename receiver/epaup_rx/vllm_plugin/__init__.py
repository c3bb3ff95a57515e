"""Runs inside vLLM, so that its workers map a release's own file.

A receiver fills a folder with a link to the weights and a `plan` of where each factor lies. It asks
for it through `routes`, in vLLM's API server, and each `worker` fills a slot from views of the file.

vLLM calls `register` in each of its processes. That only adds the routes, and one method by which
they reach the workers. Nothing of vLLM's is replaced until a receiver calls.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Change = Callable[[ModuleType], None]


def register() -> None:
    _once_imported("vllm.entrypoints.serve.lora.api_router", _add_routes)
    _once_imported("vllm.v1.worker.worker_base", _add_worker_method)


def _add_routes(module: ModuleType) -> None:
    from epaup_rx.vllm_plugin.routes import add_routes

    add_routes(module.router)


def _add_worker_method(module: ModuleType) -> None:
    def ask_for_epaup(worker: Any, plan: str) -> dict[str, Any]:
        """Never raises: after one worker's error, vLLM mixes up the later answers of the others."""
        try:
            from epaup_rx.vllm_plugin.worker import answer

            return answer(worker.model_runner, plan)
        except Exception as error:
            return {"problem": f"vLLM's internals are not as expected ({error!r})"}

    module.WorkerBase.ask_for_epaup = ask_for_epaup


def _once_imported(name: str, change: Change) -> None:
    """Importing it here would slow the start of each process that has no use for it."""
    if name in sys.modules:
        _try(change, sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))


def _try(change: Change, module: ModuleType) -> None:
    try:
        change(module)
    except Exception as error:
        from vllm.logger import init_logger

        init_logger("vllm.epaup").warning("epaup's plugin stands down: %r", error)


class _Finder:
    """Changes one module, just after Python has run it."""

    def __init__(self, name: str, change: Change) -> None:
        self._name = name
        self._change = change

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is None or spec.origin is None or type(spec.loader) is not SourceFileLoader:
            return None
        change = self._change

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                _try(change, module)

        spec.loader = Loader(name, spec.origin)
        return spec
