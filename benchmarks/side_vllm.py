"""The real worker, with one more call to compare its commit with. It runs beside vLLM."""

from collections.abc import Mapping
from typing import Any

from vllm.config import set_current_vllm_config

from grpojax.worker.server import EngineServer
from grpojax.worker.vllm_extension import tensors_of


class Server(EngineServer):
    """Serves one rank, in this process."""

    def bare_reload(self, manifest: Mapping[str, Any]) -> None:
        """Hand the mapped tensors to vLLM, with no check before and no reading back."""

        def load(rank: Any) -> None:
            tensors = tensors_of(manifest["path"])
            with set_current_vllm_config(rank.vllm_config):
                rank.model_runner.reload_weights(weights_iterator=iter(tensors.items()))

        self._backend.llm.collective_rpc(load)  # type: ignore[attr-defined]
