"""`longwatch crd`."""

import sys

import click
from pydantic import BaseModel, PydanticUserError

from longwatch.cli.common.importing import import_named
from longwatch.cli.common.output import manifest_yaml
from longwatch.kube import Json, Kind
from longwatch.kube.crd import Inexpressible, definition


def _definition_of(path: str) -> Json:
    module, name = import_named(path, "Greeting")
    model = getattr(module, name, None)
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ValueError(f"{module.__name__} has no pydantic model named {name!r}")
    values = [*vars(module).values(), *vars(sys.modules[model.__module__]).values()]
    kinds = {value for value in values if isinstance(value, Kind) and value.name == model.__name__}
    if len(kinds) != 1:
        example = f'Kind("example.com/v1", "{model.__name__}", "{model.__name__.lower()}s")'
        raise ValueError(f"{module.__name__} must have one Kind like {example}, and it has {len(kinds)}")
    try:
        return definition(kinds.pop(), model)
    except (Inexpressible, PydanticUserError) as error:
        raise click.ClickException(f"cannot make a CRD from {path}: {error}") from None


@click.command()
@click.argument("models", metavar="MODULE:MODEL...", type=_definition_of, nargs=-1, required=True)
def crd(models: tuple[Json, ...]) -> None:
    """Print the CustomResourceDefinition of a pydantic model. Reads no cluster.

    The group, version, plural and scope come from the module's Kind that has the model's name.

    \b
    longwatch crd website:Website | kubectl apply -f -
    """
    click.echo("# Written by `longwatch crd`. To change it, edit the model and run that again.")
    click.echo(manifest_yaml(list(models)), nl=False)
