"""Exports a stored run's attachment for a third party, without executing or changing the run."""

from foveate.attachments.constraints import PEER_CONSTRAINTS, ModelConstraints
from foveate.attachments.pipeline import AttachmentPipeline
from foveate.core.attachments import ExportedAttachment
from foveate.guardrails.redaction import Redactor
from foveate.run.session import RunSession


async def export_attachment(session: RunSession, attachment_id: str) -> ExportedAttachment:
    """Strip, scan and mask a file. The session has no lease, so its entries are discarded."""
    await session.load_run()
    config = session.config
    redactor = Redactor(config.guardrails, None, session.caches.findings)
    await redactor.index_messages(session.state.messages)
    pipeline = AttachmentPipeline(
        ModelConstraints(PEER_CONSTRAINTS.profile, config.policy),
        config.policy,
        state=session.state,
        blob_session=session.blob_session,
        redactor=redactor,
        tenant_id=session.tenant_id,
    )
    return await pipeline.create_resolver(session.entries).export_attachment(attachment_id)
