import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.traces.collector import collecting


@pytest.fixture
def collector(monkeypatch):
    """The real SDK exports to it. `set_tracer_provider` would outlast the test."""
    with collecting() as collector:
        collector.provider = provider = TracerProvider(shutdown_on_exit=False)
        exporter = OTLPSpanExporter(f"{collector.url}/v1/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter))
        monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
        collector.flush, collector.tracer = provider.force_flush, provider.get_tracer("host")
        yield collector
        provider.shutdown()
