"""What a company might pass to --temporal-plugin."""

import os

from temporalio import client, worker

from examples.own_worker.encryption import Encryption

KEY = "0" * 43 + "="
CODEC = "tests.cli.temporal_plugins:codec"

codec = Encryption(KEY)
codec_with_another_key = Encryption("1" * 42 + "0=")


def tracing():
    """Appends each span to the file that TEST_SPANS names, as a line of JSON."""
    from opentelemetry import trace
    from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
    from temporalio.contrib.opentelemetry import OpenTelemetryPlugin, create_tracer_provider

    spans = open(os.environ["TEST_SPANS"], "a")  # noqa: SIM115
    exporter = ConsoleSpanExporter(out=spans, formatter=lambda span: span.to_json(indent=None) + "\n")
    provider = create_tracer_provider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    AioHttpClientInstrumentor().instrument()
    return OpenTelemetryPlugin(add_temporal_spans=True)


class Audit(worker.Interceptor):
    pass


class OnlyForClients(client.Plugin):
    def configure_client(self, config):
        return config | {"interceptors": [*config["interceptors"], Audit()]}

    async def connect_service_client(self, config, next):
        return await next(config)


class OnlyForWorkers(worker.Plugin):
    ran = False

    def configure_worker(self, config):
        return config | {"identity": "set by the plugin"}

    async def run_worker(self, worker, next):
        OnlyForWorkers.ran = True
        await next(worker)

    def configure_replayer(self, config):
        return config | {"identity": "set by the plugin"}

    def run_replayer(self, replayer, histories, next):
        return next(replayer, histories)
