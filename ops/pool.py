"""`[models.NAME]`: from each model's settings to what the pool needs in order to load it.

Preparing a model downloads it, reads its tokenizer, and works out how much memory it will take.
"""

import hashlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial

import trio
from msgspec import structs

from tercet.actors.engine.local import EngineConfig
from tercet.actors.gateway.engine import GatewayConfig
from tercet.actors.gateway.translator import ASSUMED_CONTEXT
from tercet.actors.pipeline import Engine
from tercet.actors.pool.model import MemoryBudget, ModelConfig, PreparedModel
from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.errors import StartupError
from tercet.model.machine import available_memory
from tercet.model.preflight import detect_hardware, plan_share
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.memory import Hardware
from tercet.model.units import in_units
from tercet.ops.gateway import connect, draw_gateway, upstream_client
from tercet.ops.managed import open_managed, prepare_managed
from tercet.ops.model_settings import ModelSettings
from tercet.ops.settings import Settings
from tercet.wire.dialect import ServedModel

logger = logging.getLogger("tercet")

LoadConfig = Callable[[Settings], EngineConfig]
OpenLocal = Callable[[EngineConfig], AbstractAsyncContextManager[Engine]]

_CONNECT_SECONDS = 10.0  # after which an upstream that doesn't answer has failed to load


class ModelPreparer:
    def __init__(self, budget: int | None, load_config: LoadConfig, open_local: OpenLocal) -> None:
        self._host = MemoryBudget(budget or available_memory(), available_memory)
        self._gpu: MemoryBudget | None = None
        self._load_config = load_config
        self._open_local = open_local
        self._hardware: dict[tuple[str, str], Hardware] = {}
        self._hardware_lock = threading.Lock()

    def configs(self, models: Mapping[str, ModelSettings]) -> list[ModelConfig]:
        logger.info("The models share %s of memory (--memory-budget).", in_units(self._host.size))
        return [self._config(name, settings) for name, settings in models.items()]

    def _config(self, name: str, settings: ModelSettings) -> ModelConfig:
        served = ServedModel(
            name,
            settings.context_length or ASSUMED_CONTEXT,
            _digest(name, settings.upstream, settings.upstream_model, settings.command),
            created=int(time.time()),
            aliases=settings.aliases,
            detokenizes=not settings.is_gateway,
        )
        if settings.upstream is not None:
            prepare = self._upstream
        else:
            prepare = self._managed if settings.is_gateway else self._local
        in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
        return ModelConfig(
            served,
            partial(in_thread, prepare, settings, served),
            settings.unload_after,
            settings.max_waiting,
        )

    def _local(self, settings: Settings, served: ServedModel) -> PreparedModel:
        config = self._load_config(settings)
        worker = config.worker_config
        checkpoint = Checkpoint.for_worker(worker, served.name)
        hardware = self._detect_hardware(worker)
        share = plan_share(worker, checkpoint, hardware)
        logger.info(
            "%s: %s of memory while it is loaded, for a context of %d tokens.",
            *(served.name, in_units(share.memory), share.context_length),
        )
        worker = structs.replace(
            worker, kv_memory=share.kv_memory, mtp=share.has_mtp_head, is_replacement=True
        )
        numerics = (worker.quantize, worker.dtype, worker.kv_dtype, worker.device, worker.lora)
        served = replace(
            served,
            context_length=share.context_length,
            fingerprint=_digest(share.identity, *numerics, worker.tensor_parallel),
            takes_images=config.text.tiling is not None,
        )
        open_engine = partial(self._open_local, replace(config, worker_config=worker))
        budget = self._gpu if share.on_gpu else self._host
        return PreparedModel(served, config.text, open_engine, budget, share.memory)

    def _upstream(self, settings: Settings, served: ServedModel) -> PreparedModel:
        config = replace(
            draw_gateway(settings), routes_by_name=False, connect_timeout=_CONNECT_SECONDS
        )
        return PreparedModel(
            _behind_gateway(served, config),
            config.translator_config.text,
            # An engine closes its client, so each attempt needs a new one.
            lambda: connect(replace(config, client=upstream_client(settings))),
        )

    def _managed(self, settings: Settings, served: ServedModel) -> PreparedModel:
        managed = prepare_managed(settings)
        config = replace(managed.gateway, routes_by_name=False)

        @asynccontextmanager
        async def open_engine() -> AsyncIterator[Engine]:
            async with open_managed(replace(managed, gateway=config)) as (engine, process):
                prepared.memory = max(managed.file_bytes, process.resident_bytes())
                yield engine

        text = config.translator_config.text
        served = _behind_gateway(served, config)
        prepared = PreparedModel(served, text, open_engine, self._host, managed.file_bytes)
        return prepared

    def _detect_hardware(self, config: WorkerConfig) -> Hardware:
        """With the budgets as its memory. Each detection imports torch, so it is done once."""
        with self._hardware_lock:
            key = (config.device, config.quantize)
            if key not in self._hardware:
                if (hardware := detect_hardware(config)) is None:
                    raise StartupError("The process that describes this machine gave no answer.")
                if hardware.gpus and self._gpu is None:
                    self._gpu = MemoryBudget(hardware.gpu_memory, lambda: hardware.gpu_memory)
                gpu_memory = self._gpu.size if self._gpu else 0
                self._hardware[key] = structs.replace(
                    hardware, memory=self._host.size, gpu_memory=gpu_memory
                )
            return self._hardware[key]


def _behind_gateway(served: ServedModel, config: GatewayConfig) -> ServedModel:
    known = config.translator_config
    return replace(
        served, context_length=known.context_length or known.trained_context or ASSUMED_CONTEXT
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
