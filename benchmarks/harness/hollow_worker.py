"""A worker for vLLM's CPU build whose base weights are never touched, and so take no memory.

Its layers, its LoRA manager and its slots are vLLM's own, at full size. It cannot answer requests.
"""

from unittest.mock import patch

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker.cpu_worker import CPUWorker


class HollowWorker(CPUWorker):
    def load_model(self, **options):
        with (
            patch.object(DummyModelLoader, "load_weights"),
            patch.object(UnquantizedLinearMethod, "process_weights_after_loading"),
            patch.object(UnquantizedEmbeddingMethod, "process_weights_after_loading"),
        ):
            super().load_model(**options)
