import pytest


class SpanRecorder:
    """An OpenTelemetry SDK tracer that exports its finished spans to memory."""

    def __init__(self):
        pytest.importorskip("opentelemetry.sdk", reason="needs opentelemetry-sdk")
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        provider, self._exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = provider.get_tracer("test")

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    @property
    def text(self):
        return "".join(span.to_json() for span in self.spans)
