import http.server
import threading

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import timings

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += each.scope_spans[0].spans
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_spans_join_the_callers_trace_through_an_upstream(serve, replica, collector, tmp_path):
    back = replica("--otlp-endpoint", collector.url)
    upstream = {"url": back.url, "model": back.workers()[0]["model"]}
    config = tmp_path / "front.yaml"
    config.write_text(yaml.dump({"models": [{"model": "far", "upstreams": [upstream]}]}))
    front = serve("--config", config, "--otlp-endpoint", collector.url)

    reply = front.chat("secret", {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    assert list(timings(reply)) == ["upstream", "decode", "total"]
    assert front.logged(reply)["trace_id"] == back.logged(reply)["trace_id"] == TRACE
    front.chat("unsampled", {"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
    assert front.chat("hi", {"traceparent": "nonsense"}).status_code == 200
    front.close()  # which sends what is left
    back.close()

    def children(parent):
        return {span.name: span for span in collector.spans if span.parent_span_id == parent}

    name = "POST /v1/chat/completions"
    (outer,) = children(bytes.fromhex(PARENT)).values()
    assert (outer.name, outer.trace_id.hex()) == (name, TRACE)
    assert children(outer.span_id).keys() == {"upstream", "decode", name}
    inner = children(outer.span_id)[name]
    stages = children(inner.span_id)
    assert list(stages) == ["store", "tokenize", "queue", "prefill", "decode"]
    starts = [span.start_time_unix_nano for span in (outer, *stages.values())]
    assert starts == sorted(starts)
    assert starts[-1] < outer.end_time_unix_nano
    attributes = {each.key: each.value for each in inner.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 7
    assert not any(b"secret" in span.SerializeToString() for span in collector.spans)
    assert name in children(b"")  # a malformed traceparent starts a new trace
