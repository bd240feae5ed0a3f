"""This module takes a request through the registry and admission to the engine.

It releases the request's place in the queue and its adapter however the request ends.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress

from adapters.errors import AdapterChangedError, AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from app.errors import ApiError
from app.generation.features import require_feature
from app.generation.job import GenerationJob, RequestHead
from app.generation.run import Run
from app.observability.metrics import Outcome
from app.serving import mixes
from app.serving.admission import Ticket
from app.serving.names import UnusableAdapterError
from app.serving.service import Service
from app.serving.tenant import Tenant
from app.serving.wall import owned_by, resolve_adapter
from engines.protocol import InvalidRequestError

JobBuilder = Callable[[AdapterRef | None], Awaitable[GenerationJob]]
"""A job is built once the adapter is known, since an adapter can have its own chat template."""

_ATTEMPTS = 3
"""A request is submitted at most this often if its adapter's files keep changing."""


@asynccontextmanager
async def submit(
    service: Service,
    head: RequestHead,
    build_job: JobBuilder,
    *,
    tenant: Tenant,
    arrived: float,
    on_admitted: Callable[[Ticket], None],
) -> AsyncIterator[Run]:
    """Resolve the adapter, admit the request, submit it to the engine and yield its run.

    The run is yielded once its first tokens are in, so every refusal comes before a response
    begins. `on_admitted` receives the ticket as soon as there is one.
    """
    try:
        adapter = await resolve_adapter(service.registry, tenant, head.model, head.lora)
    except UnusableAdapterError as error:
        service.admission.count_unusable(error.name)
        raise
    if adapter and adapter.parts:
        require_feature(service.engine.info, "mix", "lora", called="A mix of adapters")
    name = adapter.name if adapter else service.registry.base_name
    ticket = service.admission.admit(
        name, arrived=arrived, adapter=adapter is not None, choices=head.choices, tenant=tenant
    )
    on_admitted(ticket)
    run: Run | None = None
    outcome: Outcome = "cancelled"
    try:
        if await service.lifecycle.pause.wait():
            # The name may have a new version by now. If it was unloaded, the old one still serves.
            with suppress(ApiError):
                adapter = await resolve_adapter(service.registry, tenant, head.model, head.lora)
        with ExitStack() as held:
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    run = await _attempt(service, ticket, adapter, build_job, held)
                    break
                except AdapterChangedError:
                    if attempt == _ATTEMPTS or adapter is None:
                        raise
                    held.close()
                    for part in mixes.parts_of(adapter):
                        await service.registry.refresh(part.name)
                    adapter = await resolve_adapter(service.registry, tenant, head.model, head.lora)
            assert run
            ticket.on_prompt(run.prompt_tokens)
            yield run
    except AdapterUnavailableError:
        outcome = "error"
        raise
    except ApiError as error:
        outcome = "refused" if error.status < 500 else "error"
        raise
    except (AdapterError, InvalidRequestError):
        outcome = "refused"
        raise
    except Exception:
        outcome = "error"
        raise
    finally:
        if run is None:
            ticket.finish(outcome)
        else:
            ticket.finish(
                "ok" if run.done else outcome,
                prompt_tokens=run.prompt_tokens,
                completion_tokens=run.completion_tokens,
                summary=run.summary if run.done else None,
            )


async def _attempt(
    service: Service,
    ticket: Ticket,
    adapter: AdapterRef | None,
    build_job: JobBuilder,
    held: ExitStack,
) -> Run:
    """Submit the request once. Closing `held` cancels it and releases its adapter."""
    held.enter_context(mixes.using(service.registry, adapter))
    job = await build_job(adapter)
    grammar = job.request.sampling.guide
    if grammar and not grammar.plain:
        await service.sandbox.check(grammar)
    generation = service.engine.generate(owned_by(ticket.tenant, job.request))
    held.enter_context(closing(generation))
    job = job.submitted()
    run = Run(service.engine.info, job, ticket.model, generation, ticket.on_tokens)
    await run.begin()
    return run
