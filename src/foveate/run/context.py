"""Creates and connects the objects that execute one run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.ingest import Ingestor
from foveate.attachments.pipeline import AttachmentPipeline
from foveate.core.errors import UnsupportedModalityError
from foveate.core.request import NativeToolSpec, Provider, Request, ToolSpec
from foveate.guardrails.redaction import Redactor
from foveate.request.builder import RequestBuilder
from foveate.request.header import build_header
from foveate.run.budget import BudgetTracker
from foveate.run.citation_checks import CitationChecker
from foveate.run.compaction import Compactor
from foveate.run.model_router import ModelRouter
from foveate.run.model_step import ModelStep
from foveate.run.rejection_isolation import RejectionIsolator
from foveate.run.rejection_recovery import RejectionRecovery
from foveate.run.reply_recording import ReplyRecorder
from foveate.run.reply_streaming import ReplyStreamer
from foveate.run.request_preparation import RequestPreparer, bind_hook_context
from foveate.run.session import ParentRun, RunSession
from foveate.run.summary_writer import SummaryWriter
from foveate.run.tool_execution import ToolExecutor
from foveate.run.tool_results import ToolResultConverter
from foveate.run.usage_verification import UsageVerifier
from foveate.tools.large_files import describe_file_tools
from foveate.tools.tool import Tool, ToolSource


@dataclass(frozen=True, slots=True, repr=False)
class RunContext:
    """What a command and the loop need in order to execute a run."""

    model: ModelConstraints
    ingestor: Ingestor
    builder: RequestBuilder
    model_step: ModelStep
    tool_executor: ToolExecutor
    result_converter: ToolResultConverter


async def create_run_context(session: RunSession) -> RunContext:
    """Query the providers' profiles and the tool sources. Call it after loading the state."""
    config, caches, parent = session.config, session.caches, session.parent
    state, entries, writer = session.state, session.entries, session.writer
    budget = BudgetTracker(
        run_id=session.run_id,
        budget=config.budget,
        batch_budget=config.batch_budget,
        prices=config.prices,
        state=state,
        entries=entries,
        writer=writer,
        parent=parent.budget if parent else None,
    )
    router = await _create_router(session, config.provider, budget)
    tools, server_instructions = await _collect_tools(config.tools)
    if tools:
        await _require_tool_support(router.providers, [tool.spec for tool in tools.values()])
    redactor = Redactor(config.guardrails, parent.redactor if parent else None, caches.findings)
    await redactor.index_messages(parent.state.messages if parent else ())
    header = await build_header(
        redactor,
        prompt=config.prompt,
        tools=[_fit_spec(tool.spec, router.model) for tool in tools.values()],
        untrusted_tool_names=[name for name, tool in tools.items() if tool.is_remote],
        server_instructions=server_instructions,
        output_schema=config.output.schema if config.output else None,
    )
    tools = {spec.name: tools[spec.name] for spec in header.request.tools}
    pipeline = AttachmentPipeline(
        router.model,
        config.policy,
        state=state,
        blob_session=session.blob_session,
        redactor=redactor,
        tenant_id=session.tenant_id,
        parent_access=parent.access if parent else None,
        record_describer_usage=partial(budget.record_usage, purpose="describer"),
    )
    has_citations = bool(config.output and config.output.has_citations)
    file_tools = describe_file_tools(tools.values(), has_citations)
    ingestor, resolver = pipeline.create_ingestor(file_tools), pipeline.create_resolver(entries)
    builder = RequestBuilder(pipeline, header, file_tools)
    builder.restore_snapshot(session.request_snapshot)
    session.builder, session.request_snapshot = builder, None
    result_converter = ToolResultConverter(ingestor, redactor, entries)
    tool_executor = ToolExecutor(
        run=ParentRun(
            run_id=session.run_id,
            tenant_id=session.tenant_id,
            depth=parent.depth + 1 if parent else 1,
            config=config,
            caches=caches,
            control=session.control,
            state=state,
            entries=entries,
            budget=budget,
            redactor=redactor,
            access=pipeline.access,
            parent=parent,
        ),
        tools=tools,
        writer=writer,
        converter=result_converter,
        resolver=resolver,
    )
    recorder = ReplyRecorder(
        output=config.output,
        citations=CitationChecker(resolver, pipeline.pages),
        state=state,
        entries=entries,
        emitter=session.emitter,
        ingestor=ingestor,
        redactor=redactor,
    )
    model_step = await _create_model_step(
        session, router, builder, ingestor, redactor, budget, recorder
    )
    return RunContext(router.model, ingestor, builder, model_step, tool_executor, result_converter)


async def _create_router(
    session: RunSession, provider: Provider, budget: BudgetTracker
) -> ModelRouter:
    overrides = session.caches.get_profile_overrides(session.tenant_id)
    router = await ModelRouter.create(
        provider, session.config.policy, session.entries, overrides, session.state.profile_overrides
    )
    for member in router.providers if budget.limits_cost else ():
        await budget.require_price(await member.profile())
    return router


async def _create_model_step(
    session: RunSession,
    router: ModelRouter,
    builder: RequestBuilder,
    ingestor: Ingestor,
    redactor: Redactor,
    budget: BudgetTracker,
    recorder: ReplyRecorder,
) -> ModelStep:
    config, state, entries, writer = session.config, session.state, session.entries, session.writer
    model, compactor = router.model, None
    if settings := config.compaction:
        compactor = Compactor(
            max_tokens=settings.max_tokens,
            summary_writer=SummaryWriter(
                prompt=settings.prompt,
                router=await _create_router(session, settings.provider or config.provider, budget),
                entries=entries,
                budget=budget,
            ),
            state=state,
            entries=entries,
            writer=writer,
            model=model,
            builder=builder,
            redactor=redactor,
        )
    return ModelStep(
        max_iterations=config.max_iterations,
        # The default loop commits next anyway, so the reply can share that write.
        commit_reply=bool(config.loop or config.before_tool),
        state=state,
        entries=entries,
        writer=writer,
        budget=budget,
        router=router,
        preparer=RequestPreparer(
            before_model=config.before_model and bind_hook_context(config.before_model, session),
            state=state,
            writer=writer,
            purge_tracker=session.purge_tracker,
            router=router,
            builder=builder,
            ingestor=ingestor,
            compactor=compactor,
        ),
        streamer=ReplyStreamer(
            router=router,
            is_json=config.output is not None,
            entries=entries,
            writer=writer,
            emitter=session.emitter,
            purge_tracker=session.purge_tracker,
            redactor=redactor,
            budget=budget,
        ),
        verifier=UsageVerifier(
            verify_images=config.policy.verify_seen,
            state=state,
            entries=entries,
            model=model,
            builder=builder,
        ),
        recovery=RejectionRecovery(
            entries=entries,
            writer=writer,
            model=model,
            tenant_overrides=session.caches.get_profile_overrides(session.tenant_id),
            builder=builder,
            isolator=RejectionIsolator(
                router=router, state=state, entries=entries, builder=builder, budget=budget
            ),
        ),
        recorder=recorder,
    )


async def _collect_tools(
    sources: Sequence[Tool | ToolSource],
) -> tuple[dict[str, Tool], dict[str, str]]:
    """Return the tools by name, and each MCP server's instructions by the server's name."""
    tools: dict[str, Tool] = {}
    instructions: dict[str, str] = {}
    for source in sources:
        for tool in [source] if isinstance(source, Tool) else await source.list_tools():
            if tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"Two tools are named {tool.name!r}. Tool names must be unique.")
        if text := getattr(source, "instructions", None):
            instructions[getattr(source, "name", type(source).__name__)] = text
    # A vendor's error identifies a function by its index, so the vendor's own tools come last.
    return dict(sorted(tools.items(), key=lambda item: _get_rank(item[1].spec))), instructions


def _fit_spec(spec: ToolSpec, model: ModelConstraints) -> ToolSpec:
    if isinstance(spec, NativeToolSpec) and not spec.is_server_tool:
        return replace(spec, screenshot_size=model.fit_image_size(*spec.screenshot_size))
    return spec


def _get_rank(spec: ToolSpec) -> int:
    return 1 + spec.is_server_tool if isinstance(spec, NativeToolSpec) else 0


async def _require_tool_support(providers: Sequence[Provider], specs: Sequence[ToolSpec]) -> None:
    for provider in providers:
        if not (profile := await provider.profile()).tools:
            message = f"{profile.model} cannot call tools. Remove them, or use another model."
            raise UnsupportedModalityError(message, modality="tools", model=profile.model)
        for spec in (spec for spec in specs if isinstance(spec, NativeToolSpec)):
            if not spec.is_server_tool:
                is_supported, modality = profile.vision != "no", "image"
            else:
                supports = getattr(provider, "supports_server_tool", lambda *_: False)
                is_supported, modality = supports(spec, Request((), tools=tuple(specs))), "tools"
            if not is_supported:
                raise UnsupportedModalityError(
                    f"{profile.vendor}:{profile.model} does not support the {spec.name} tool"
                    f"{', or not with these other tools' if len(specs) > 1 else ''}. "
                    "Remove it from tools, or use another model.",
                    modality=modality,
                    model=profile.model,
                )
