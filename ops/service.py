"""The server's life, whoever hosts it: load the model, serve it, and end if that fails."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn

import trio
from msgspec.structs import replace

from tercet.actors.engine.local import EngineConfig, LocalEngine, open_engine
from tercet.actors.engine.scheduler.requests import SchedulerLimits
from tercet.actors.engine.worker.process import open_process
from tercet.actors.ingress.access import Access, ApiKeys
from tercet.actors.ingress.app import App
from tercet.actors.ingress.capacity import raise_descriptor_limit
from tercet.actors.ingress.page.routes import page_route
from tercet.actors.ingress.render import RenderRoutes
from tercet.actors.ingress.routes import Routes
from tercet.actors.ingress.sockets.routes import SocketRoutes
from tercet.actors.ingress.stored import stored_routes
from tercet.actors.pipeline import Engine, Pipeline
from tercet.actors.pool.engine import PoolPipeline, open_pool
from tercet.model.checkpoint.checkpoint import NO_IMAGES, Checkpoint, ImageSettings
from tercet.model.checkpoint.companions import check_draft_model
from tercet.model.checkpoint.fetch import fetch_checkpoint
from tercet.model.checkpoint.lora.fetch import fetch_adapter
from tercet.model.collector import settle_collector
from tercet.model.errors import StartupError, first_cause
from tercet.model.preflight import check_fit, free_memory
from tercet.model.protocol import WorkerConfig
from tercet.model.sampling import Defaults, model_sampling
from tercet.model.text.text_model import TextModel
from tercet.ops.console.server.actor import ConsoleActor
from tercet.ops.default_model import fallback_sampling, model_to_serve
from tercet.ops.metrics import Metrics
from tercet.ops.model_settings import ModelSettings, check_engine_settings, model_settings
from tercet.ops.roles import role_for
from tercet.ops.settings import Settings, misspelt_variables
from tercet.ops.storage import storage_for

logger = logging.getLogger("tercet")


def load_engine_config(settings: Settings) -> EngineConfig:
    """Find or download the model, and load its text side."""
    model = model_to_serve(settings)
    # One of several models is loaded only when a request needs it.
    logger.info("%s %s", "Preparing" if isinstance(settings, ModelSettings) else "Loading", model)
    worker_config = WorkerConfig(
        checkpoint="",
        stop_tokens=(),
        quantize=settings.quantize,
        dtype=settings.dtype,
        kv_dtype=settings.kv_dtype,
        device=settings.device,
        tensor_parallel=settings.tensor_parallel,
        threads=settings.threads,
        context_length=settings.context_length,
        kv_memory=None if settings.kv_memory is None else int(settings.kv_memory),
        speculate=settings.speculate,
        kv_disk=int(settings.kv_disk),
        kv_disk_dir=str(settings.kv_disk_dir),
        weights_dir=str(settings.weights_dir),
        lora=str(fetch_adapter(settings.lora)) if settings.lora else "",
        image_size=settings.image_size,
    )
    draft = None
    if settings.draft_model:  # It comes first, so that the model's memory plan can count it.
        # The adapter and the sizes of context and KV are the model's, and not the draft model's.
        own = replace(worker_config, lora="", context_length=None, kv_memory=None, speculate=False)
        draft = fetch_checkpoint(settings.draft_model, partial(check_fit, own), images=NO_IMAGES)
        worker_config = replace(worker_config, draft_model=str(draft.path))

    def load_text(checkpoint: Checkpoint) -> TextModel:
        if draft:
            check_draft_model(checkpoint, draft)
        if fault := checkpoint.vision_fault:
            logger.warning("This model will read only text. Its vision encoder: %s.", fault)
        return TextModel.load(
            checkpoint,
            format=settings.format,
            chat_template=settings.chat_template,
            tool_aliases=settings.tool_aliases,
            image_size=settings.image_size,
            takes_images=checkpoint.takes_images,
        )

    text: TextModel | None = None

    def preflight(checkpoint: Checkpoint) -> None:
        nonlocal text
        check_fit(worker_config, checkpoint)
        text = load_text(checkpoint)  # A bad tokenizer or template is a refusal too.

    images = ImageSettings(settings.images, settings.image_size, settings.mmproj or "")
    checkpoint = fetch_checkpoint(
        model, preflight, partial(free_memory, worker_config), images=images
    )
    text = text or load_text(checkpoint)
    worker_config = replace(
        worker_config,
        checkpoint=str(checkpoint.path),
        stop_tokens=tuple(text.stop_tokens),
        marker_tokens=text.marker_tokens,
        images=text.tiling is not None,
        mmproj=checkpoint.images.mmproj,
    )
    sampling = (
        settings.defaults.as_sampling(),
        model_sampling(checkpoint.generation_config),
        fallback_sampling(checkpoint.name),
    )
    return EngineConfig(
        name=settings.served_model_name or checkpoint.name,
        text=text,
        worker_config=worker_config,
        open_worker=open_process,
        defaults=Defaults(sampling, settings.defaults.as_thinking()),
        limits=SchedulerLimits(settings.max_running, settings.max_waiting),
        step_timeout=settings.step_timeout,
        image_hosts=settings.image_hosts,
        idle_prefill=settings.idle_prefill,
    )


class Service:
    """The app answers from the start, with 503 until `run` has loaded the model."""

    def __init__(
        self,
        settings: Settings,
        load_config: Callable[[Settings], EngineConfig] = load_engine_config,
    ) -> None:
        self._models = model_settings(settings) if settings.models else {}
        if not self._models:
            check_engine_settings(settings)
        self.settings = settings
        self._load_config = load_config
        self.routes = Routes(keep_alive=settings.keep_alive)
        self.storage = storage_for(settings)
        self.sockets = SocketRoutes(self.routes, self.storage.turns, settings.max_sockets)
        self._metrics = Metrics(self.routes, key_names=settings.api_keys)
        self.console = ConsoleActor(settings)
        keys = ApiKeys.of(settings.api_key, settings.api_keys)
        access = Access(keys, settings.allowed_origins, settings.allow_keyless)
        self._role = role_for(settings, self.routes, self.storage)
        table = [
            *self.routes.table(),
            *stored_routes(self.routes, self.storage),
            *RenderRoutes(self.routes, self.storage.turns).table(),
            *self.sockets.table(),
            self._metrics.route(),
            page_route(),
        ]
        self.app = App(self._role.adapt(table), access)
        self.sockets.install(self.app)

    async def serve_model(self, address: str | None = None) -> None:
        await self.storage.store.open()
        async with self._open_engine() as engine:
            settle_collector()
            pipeline = (PoolPipeline if self._models else Pipeline)(
                engine,
                share_cache=self.settings.share_cache,
                strict_names=self.settings.strict_model_names,
            )
            pipeline.observers.append(self._metrics.observe)
            self.console.watch(pipeline)
            self.routes.loaded = pipeline
            names = ", ".join(pipeline.engines)
            logger.info("Serving %s%s", names, f" at {address}" if address else "")
            await self._role.run(pipeline)

    @asynccontextmanager
    async def _open_engine(self) -> AsyncIterator[Engine]:
        """Each kind of engine is imported on demand, so that no other delays a start."""
        settings = self.settings
        in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
        if self._models:
            from tercet.ops.pool import ModelPreparer

            preparer = ModelPreparer(settings.memory_budget, self._load_config, _open_local)
            async with open_pool(preparer.configs(self._models), settings.keep_alive) as pool:
                yield pool
        elif settings.upstream is not None:
            from tercet.ops.gateway import open_gateway

            async with open_gateway(settings) as gateway:
                yield gateway
        elif settings.is_gateway:
            from tercet.ops.managed import open_managed, prepare_managed

            async with open_managed(await in_thread(prepare_managed, settings)) as (gateway, _):
                yield gateway
        else:
            async with _open_local(await in_thread(self._load_config, settings)) as engine:
                yield engine

    async def run(self, address: str | None = None) -> None:
        """Serve until cancelled. Any failure ends the process, as nothing useful would be left."""
        raise_descriptor_limit()
        for variable, meant in misspelt_variables():
            logger.warning("%s is not a setting, and is ignored; did you mean %s?", variable, meant)
        try:
            async with self.console.opened(address):
                await self.serve_model(address)
        except* StartupError as failure:
            exit_with(first_cause(failure))
        except* Exception:
            logger.exception("A shared actor has failed")
            exit_with("stopping after an internal error.")

    async def drain(self, seconds: float) -> None:
        self.sockets.drain()
        self.console.drain()
        if self.routes.loaded is not None:
            await self.routes.loaded.drain(seconds)


def exit_with(cause: object) -> NoReturn:
    # Hypercorn would log an exception, SystemExit included, and go on serving.
    print(f"tercet: {cause}", file=sys.stderr, flush=True)
    os._exit(1)


@asynccontextmanager
async def _open_local(config: EngineConfig) -> AsyncIterator[LocalEngine]:
    async with open_engine(config) as engine:
        _announce(engine)
        yield engine


def _announce(engine: LocalEngine) -> None:
    for note in engine.worker_info.notes:
        (logger.warning if note.is_warning else logger.info)("%s", note.text)
    for line in engine.text.notes:
        logger.info("%s", line)
    for warning in engine.text.warnings:
        logger.warning("%s", warning)
