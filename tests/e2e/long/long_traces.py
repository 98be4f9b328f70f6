"""A fork's spans, as OpenTelemetry's own definitions decode them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from region import Region, wait_for
from sandboxes import create


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = {it.key: it.value.string_value for it in batch.resource.attributes}
            spans = (span for scope in batch.scope_spans for span in scope.spans)
            self.server.spans += [(resource["service.instance.id"], span) for span in spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_fork_is_one_trace_through_gateway_control_and_both_workers(binary, scratch, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    with Region(binary, scratch / "region", ["--accelerator=tcg"], env) as region:
        parent = create().sandbox_id
        placement = {"Forkyard-Placement": "other-host"}
        answer = region.api("POST", f"/sandboxes/{parent}/fork", headers=placement)
        child = answer.json()[0]["sandbox"]["sandboxID"]
        trace = bytes.fromhex(answer.headers["X-Request-Id"])
        source, target = region.worker_of(parent), region.worker_of(child)
        route = "POST /sandboxes/{sandboxID}/fork"
        wanted = {("gateway", route), ("control-1", "fork")}
        wanted |= {(source, name) for name in ["capture", "upload", "commit"]}
        wanted |= {(target, name) for name in ["start", "wait", "restore", "handshake"]}

        def spans():
            return [(node, span) for node, span in collector.spans if span.trace_id == trace]

        try:
            wait_for("the spans", lambda: wanted <= {(node, it.name) for node, it in spans()}, 60)
        finally:
            print(*((node, span.name) for node, span in spans()), sep="\n")

    by_id = {span.span_id: span for _, span in spans()}
    assert [it.name for it in by_id.values() if it.parent_span_id not in by_id] == [route]
    assert all(0 < it.start_time_unix_nano <= it.end_time_unix_nano for it in by_id.values())
