"""OpenTelemetry spans, made after each request from the timings that were taken anyway."""

import time
from time import perf_counter

from opentelemetry import propagate, trace

from seqserve.core.errors import InputError

from .calls import Call

PATHS = {"infer": "/v2/models/{name}/infer", "grpc": "/inference.GRPCInferenceService/ModelInfer"}


class Tracing:
    """Sends spans where the standard `OTEL_*` variables say, which the SDK reads."""

    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise InputError("Traces need an extra. Run: pip install '.[traces]'") from None
        named = Resource.create({"service.name": "seqserve"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("seqserve")

    def record(self, call: Call) -> None:
        epoch = time.time() - perf_counter()

        def to_nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        method = "POST" if call.method == "POST" else "_OTHER"
        route = PATHS.get(call.route, f"/{call.route}")
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in call.headers.items()}
        span = self._tracer.start_span(
            f"{method} {route}",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            {
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": call.status,
                "seqserve.request_id": call.id.decode(),
                "seqserve.items": call.items,
            },
            start_time=to_nanoseconds(call.started),
        )
        if call.model and call.version:
            span.set_attribute("seqserve.model", call.model)
            span.set_attribute("seqserve.version", call.version)
        if call.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        if call.outcome:
            timing = call.outcome.timing
            inside, start = trace.set_span_in_context(span), timing.queued
            for name, seconds in (("queue", timing.waiting), ("compute", timing.compute)):
                part = self._tracer.start_span(name, inside, start_time=to_nanoseconds(start))
                part.end(to_nanoseconds(start := start + seconds))
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
