"""`longwatch new`."""

import keyword
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from string import Template

import click

from longwatch.cli.common.controllers import built_ins
from longwatch.cli.common.output import say

_TEMPLATE = Path(__file__).with_name("template")
# With --operation, these files replace those of the same name.
_OPERATION_TEMPLATE = Path(__file__).with_name("operation_template")
# The project's own folders, and the names that its modules import or define.
_TAKEN = {"tests", "all", "kind", "model", "resource", "field", "column", "rule", "json", "spec", "status"}
_TAKEN |= {"annotated", "context", "controller", "done", "gone", "outcome", "right", "watch", "stalled"}
_TAKEN_WITH_AN_OPERATION = {"change", "key-workflow", "operation", "publish", "publisher", "step-failed"}


def _name(value: str) -> str:
    package = value.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", value) or len(value) > 40:
        raise ValueError("use up to 40 lower-case letters, digits and hyphens, as in backup-plan")
    if Path(value).exists() or Path(value).is_symlink():
        raise ValueError(f"{value} exists already; choose another name or folder")
    reserved = keyword.iskeyword(package) or keyword.iskeyword(value.title())
    if reserved or value in _TAKEN or value in built_ins() or find_spec(package):
        raise ValueError(f"Python or Longwatch already uses the name {value}; choose another")
    return value


def _group(value: str) -> str:
    if not re.fullmatch(r"[a-z0-9]+(-+[a-z0-9]+)*(\.[a-z0-9]+(-+[a-z0-9]+)*)+", value) or len(value) > 200:
        raise ValueError("use a domain name in lower case, such as example.com")
    if re.search(r"(^|\.)(k8s|kubernetes)\.io$", value):
        raise ValueError("that domain is reserved for Kubernetes' own APIs; use one of yours")
    return value


@click.command()
@click.argument("name", type=_name)
@click.option(
    "--group", type=_group, metavar="DOMAIN", default="example.com", show_default=True, help="The API group."
)
@click.option("--operation", is_flag=True, help="Give it an operation: a procedure that waits for approval.")
def new(name: str, group: str, operation: bool) -> None:
    """Write a small controller project, with tests, into a new folder NAME.

    NAME also names the controller and its custom resource: backup-plan gives the kind BackupPlan.
    """
    if operation and name in _TAKEN_WITH_AN_OPERATION:
        raise click.UsageError(f"a project with an operation already uses the name {name}; choose another")
    folder = Path(name)
    try:
        folder.mkdir()
        try:
            _write_project(folder, _names(name, group), operation)
        except BaseException:
            shutil.rmtree(folder)
            raise
    except OSError as error:
        raise click.ClickException(f"cannot write {folder}: {error.strerror}") from None
    say(
        f"Wrote {folder}/. Its README.md says how to run and deploy it.",
        "To test it, with Longwatch's extra `testing` installed:",
        "",
        f"  cd {folder} && pytest",
    )


def _names(name: str, group: str) -> dict[str, str]:
    """The values of the template's placeholders."""
    package, singular = name.replace("-", "_"), name.replace("-", "")
    plural = re.sub(r"(?<=[^aeiou])y$", "ie", singular) + (
        "es" if re.search(r"(s|x|z|ch|sh)$", singular) else "s"
    )
    return {
        "name": name,
        "package": package,
        "kind": "".join(map(str.capitalize, name.split("-"))),
        "constant": f"{package.upper()}_KIND",
        "plural": plural,
        "group": group,
        "version": version("longwatch"),
    }


def _write_project(folder: Path, names: dict[str, str], operation: bool) -> None:
    templates = [_TEMPLATE, _OPERATION_TEMPLATE] if operation else [_TEMPLATE]
    sources = {source.relative_to(root): source for root in templates for source in root.rglob("*.tmpl")}
    for path, source in sources.items():
        relative = str(path.with_suffix(""))
        target = folder / relative.replace("package", names["package"])
        target.parent.mkdir(exist_ok=True)
        target.write_text(Template(source.read_text()).substitute(names))
    # These two files come from the same commands that the project's README gives for updating them.
    generated = {
        "crd.yaml": ["crd", f"{names['package']}.model:{names['kind']}"],
        "rights.yaml": ["rbac", f"--controllers={names['package']}.controller:controller", "--helm-values"],
    }
    for file, arguments in generated.items():
        command = [sys.executable, "-B", "-m", "longwatch", *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise click.ClickException(f"cannot write {file}: {result.stderr}")
        (folder / file).write_text(result.stdout)
