"""`--temporal-plugin`: the user's own codec, interceptors or tracing, for every connection to Temporal."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
from temporalio import client, worker
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec
from temporalio.plugin import SimplePlugin

from longwatch.cli.common.importing import import_named
from longwatch.cli.common.options import Command, option
from longwatch.core.text import explain

CODEC_ADVICE = "if the workers use a payload codec, pass it with --temporal-plugin module:name"

_CHOSEN = "longwatch.temporal_plugins"


def temporal_plugin_option(command: Command) -> Command:
    """Add the flag to a command. `chosen_plugins` gives its value."""
    return option(
        "--temporal-plugin",
        multiple=True,
        metavar="MODULE:NAME",
        callback=_load_all,
        expose_value=False,
        help="A Temporal plugin, payload codec, data converter or interceptor of your own. Can be repeated.",
    )(command)


def chosen_plugins() -> list[client.Plugin]:
    """The plugins of the command that is running, in the order of their flags."""
    plugins: list[client.Plugin] = click.get_current_context().meta.get(_CHOSEN, [])
    return plugins


def replayer_options(plugins: Sequence[client.Plugin]) -> dict[str, Any]:
    """Arguments that set a Replayer up as a worker would be, whose client has these plugins."""
    config = client.ClientConfig(data_converter=DataConverter.default, interceptors=[])  # type: ignore[typeddict-item]
    for plugin in plugins:
        if not isinstance(plugin, worker.Plugin):
            config = plugin.configure_client(config)
    return {
        "data_converter": config["data_converter"],
        "interceptors": [one for one in config["interceptors"] if isinstance(one, worker.Interceptor)],
        "plugins": [plugin for plugin in plugins if isinstance(plugin, worker.Plugin)],
    }


def load_plugin(path: str) -> client.Plugin:
    """Import `module:name` as a client plugin. Temporal also applies those to the client's workers.

    The name is a plugin, a codec, a data converter or an interceptor, or else a class or function that
    makes one from no arguments. Raises ValueError with the cause.
    """
    module, name = import_named(path, "plugin")
    if not hasattr(module, name):
        raise ValueError(f"{module.__name__} has nothing named {name!r}")
    found = getattr(module, name)
    try:
        found = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"calling {path} with no arguments failed: {explain(error)}") from None
    match found:
        case client.Plugin():
            return found
        case worker.Plugin():
            return _WorkerPlugin(found)
        case PayloadCodec():
            return SimplePlugin(path, data_converter=lambda converter: _with_codec(converter, found))
        case DataConverter():
            return SimplePlugin(path, data_converter=found)
        case client.Interceptor() | worker.Interceptor():
            return SimplePlugin(path, interceptors=[found])
    raise ValueError(
        f"{path} is a {type(found).__name__}, "
        "and not a Temporal plugin, payload codec, data converter or interceptor"
    )


def _load_all(ctx: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> None:
    # Commas separate them too, as they do in --controllers.
    paths = dict.fromkeys(path.strip() for value in values for path in value.split(",") if path.strip())
    if values and not paths:
        # An unset shell variable must not turn encryption off without a word.
        raise click.BadParameter("it is empty")
    try:
        ctx.meta[_CHOSEN] = [load_plugin(path) for path in paths]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _with_codec(converter: DataConverter | None, codec: PayloadCodec) -> DataConverter:
    """By default Temporal leaves error messages outside the codec, and they can quote a cluster's data."""
    return replace(
        converter or DataConverter.default,
        payload_codec=codec,
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )


class _WorkerPlugin(SimplePlugin):
    """Lets a client carry a plugin that is only for workers."""

    def __init__(self, plugin: worker.Plugin) -> None:
        super().__init__(plugin.name())
        self._plugin = plugin

    def configure_worker(self, config: worker.WorkerConfig) -> worker.WorkerConfig:
        return self._plugin.configure_worker(config)

    def configure_replayer(self, config: worker.ReplayerConfig) -> worker.ReplayerConfig:
        return self._plugin.configure_replayer(config)

    async def run_worker(self, *arguments: Any, **named: Any) -> None:
        await self._plugin.run_worker(*arguments, **named)

    def run_replayer(self, *arguments: Any, **named: Any) -> Any:
        return self._plugin.run_replayer(*arguments, **named)
