"""Reads the rollout objects and policies out of a file that is meant for `kubectl apply`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import yaml

from longwatch.controllers.rollout.rules.spec.kinds import FORMS
from longwatch.kube import Json
from longwatch.kube.yaml_loader import Excessive, Loader

_LARGEST_FILE = 4 * 2**20
_VERSIONS = {form.name: form.kind.api_version for form in FORMS.values()}


class _Loader(Loader):
    """Reads an unquoted date or time as text, as kubectl does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_manifests(file: BinaryIO) -> list[Json]:
    """Objects of other kinds are skipped. Raises ValueError."""
    found = [obj for obj in read_objects(file) if _is_for_rollouts(obj)]
    if not any(obj["kind"] in _VERSIONS for obj in found):
        raise ValueError("it holds no NodeWright or Skyhook")
    return found


def read_objects(file: BinaryIO) -> list[Json]:
    if len(content := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
        raise ValueError(f"it is over {_LARGEST_FILE // 2**20} MiB")
    try:
        return [obj for document in _documents(content) for obj in _objects(document)]
    except Excessive as error:
        raise ValueError(str(error)) from None
    except (yaml.YAMLError, RecursionError) as error:
        detail = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise ValueError(f"it is not valid YAML or JSON: {detail}") from None


def _documents(content: bytes) -> list[object]:
    # JSON that is indented with tabs is not valid YAML.
    with suppress(ValueError):
        return [json.loads(content)]
    return list(yaml.load_all(content, _Loader))


def _objects(document: object) -> Iterator[Json]:
    match document:
        case {"kind": str(), "items": list(items)}:
            for item in items:
                yield from _objects(item)
        case {"kind": str(), "apiVersion": str()} if isinstance(document, dict):
            yield document
        case None:
            pass
        case _:
            raise ValueError("one of its documents has no apiVersion and kind")


def _is_for_rollouts(obj: Json) -> bool:
    kind, version, metadata = obj["kind"], obj["apiVersion"], obj.get("metadata")
    if kind not in _VERSIONS and version not in _VERSIONS.values():
        return False
    if kind != "DeploymentPolicy" and _VERSIONS.get(kind) != version:
        known = " and ".join(f"{name} of {served}" for name, served in _VERSIONS.items())
        raise ValueError(f"there is no kind {kind} of {version}; there are {known}")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("name"), str) or not metadata["name"]:
        raise ValueError(f"a {kind} has no metadata.name")
    what = f"{kind} {metadata['name']}"
    if not isinstance(obj.get("spec"), dict):
        raise ValueError(f"{what} has no spec")
    for field in ("annotations", "labels"):
        if not isinstance(values := metadata.get(field) or {}, dict):
            raise ValueError(f"metadata.{field} of {what} must be a map")
        for key, value in values.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise ValueError(f"{key} in the {field} of {what} must be text; put its value in quotes")
    return True
