"""Describes and queries a table attachment, with its sensitive values hidden from the SQL."""

import asyncio

import msgspec

from foveate.attachments.blob_session import BlobSession
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.large_files.derived_data import DerivedData
from foveate.core.attachments import MediaRef
from foveate.core.errors import InvalidMediaError
from foveate.core.messages import ToolOutput
from foveate.guardrails.pseudonyms import Pseudonymizer
from foveate.guardrails.redaction import Redactor
from foveate.guardrails.types import get_guardrail_key
from foveate.media import tables


class TableService:
    def __init__(
        self,
        blob_session: BlobSession,
        derived: DerivedData,
        runner: ConversionRunner,
        redactor: Redactor,
    ) -> None:
        self._session, self._derived = blob_session, derived
        self._runner, self._redactor = runner, redactor

    async def describe_tables(self, ref: MediaRef) -> str:
        """Return each table's columns, types, row count and first rows."""
        database, pseudonymizer = await self._get_visible_database(ref)
        text = await self._runner.run_in_worker(ref, tables.describe_database, database)
        return await pseudonymizer.restore_detectable(text)

    async def query_tables(self, ref: MediaRef, sql: str) -> ToolOutput:
        if not tables.is_table(ref.media_type):
            raise LookupError(
                f"{ref.id} is {ref.media_type}, not CSV, TSV, JSON Lines, Parquet or a workbook."
            )
        database, pseudonymizer = await self._get_visible_database(ref)
        sql = pseudonymizer.hide_known_values(sql, self._redactor.list_used_values())
        try:
            text = await self._runner.run_in_worker(ref, tables.run_query, database, sql)
            is_success = True
        except InvalidMediaError as error:  # It can quote a value, so it is not journal text.
            text, is_success = str(error), False
        text = await pseudonymizer.restore_detectable(text)
        if pseudonymizer.values:
            text += "\nA guardrail replaced some values with labels before the query ran."
        result = self._derived.stage_result(ref, text, "query result")
        return ToolOutput(parts=[result], success=is_success)

    async def _get_database(self, ref: MediaRef) -> bytes:
        async def build_database() -> bytes:
            data = await self._session.read_source(ref)
            return await self._runner.run_in_worker(ref, tables.build_database, data, ref)

        return await self._derived.get_or_build(ref, "tables", None, build_database)

    async def _get_visible_database(self, ref: MediaRef) -> tuple[bytes, Pseudonymizer]:
        pseudonymizer = Pseudonymizer(self._redactor.text_guardrails)
        if not pseudonymizer.guardrails:
            return await self._get_database(ref), pseudonymizer

        async def hide_values() -> bytes:
            database, replacements = await self._get_database(ref), dict[str, str]()
            columns = await self._runner.run_in_worker(ref, tables.list_text_values, database)
            for name, values in columns.items():
                replacements |= await pseudonymizer.hide_column(name, values)
            arguments = tables.map_text_values, database, replacements
            hidden = await self._runner.run_in_worker(ref, *arguments)
            return msgspec.msgpack.encode((hidden, pseudonymizer.values))

        keys = list(map(get_guardrail_key, pseudonymizer.guardrails))
        data = await self._derived.get_or_build(ref, "hidden_tables", keys, hide_values)
        database, values = await asyncio.to_thread(msgspec.msgpack.decode, data)
        return database, Pseudonymizer(pseudonymizer.guardrails, values)
