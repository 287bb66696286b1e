"""Stands in for a collector: it takes OTLP over HTTP on loopback, and keeps the spans."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE, CALLER = "5e" * 16, "c4" * 8
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "shop=7"}


class Span(dict):
    """Its items are its attributes."""

    def __init__(self, sent):
        for each in sent.attributes:
            self[each.key] = getattr(each.value, each.value.WhichOneof("value"))
        self.name, self.state = sent.name, sent.trace_state
        self.trace, self.id = sent.trace_id.hex(), sent.span_id.hex()
        self.parent = sent.parent_span_id.hex()
        self.start, self.end = sent.start_time_unix_nano / 1e9, sent.end_time_unix_nano / 1e9
        self.links = [link.span_id.hex() for link in sent.links]
        self.is_error = sent.status.code == sent.status.STATUS_CODE_ERROR


class Collector:
    def __init__(self):
        self.spans, self.received = [], b""
        self.flush = lambda: None

    def named(self, name):
        self.flush()
        return sorted((span for span in self.spans if span.name == name), key=lambda s: s.start)

    def of_message(self, message_id):
        return [span for span in self.named("message") if span["midturn.message.id"] == message_id]

    def take(self, body):
        self.received += body
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [Span(sent) for scope in resource.scope_spans for sent in scope.spans]


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            collector.take(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield collector
        finally:
            server.shutdown()
            thread.join()
