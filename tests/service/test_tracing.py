from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.servers import serve
from tests.service.calls import SINE, answer

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


def test_a_request_joins_its_callers_trace(one_model):
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with serve(one_model, "--traces", env=endpoint | {"no_proxy": "127.0.0.1"}) as server:
            headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
            answer(server.client.post("/classify", json={"sequences": [SINE]}, headers=headers))
        collector.shutdown()
    queue, compute, request = collector.spans
    assert [span.name for span in collector.spans] == ["queue", "compute", "POST /classify"]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, CALLER)
    assert queue.parent_span_id == compute.parent_span_id == request.span_id
    assert request.start_time_unix_nano < compute.start_time_unix_nano < request.end_time_unix_nano
    attributes = {each.key: each.value.string_value for each in request.attributes}
    assert attributes["seqserve.model"] == "waves"
