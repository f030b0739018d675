"""The rules by which a test says how the pods on a node behave."""

import functools
import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from longwatch.kube import Json, labels_of
from longwatch.kube.yaml_loader import Loader

_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_CONFIG = ConfigDict(
    extra="forbid", frozen=True, alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
)


class _Command(BaseModel):
    model_config = _CONFIG

    stdout: str = ""
    stderr: str = ""
    exit_code: Annotated[int, Field(ge=0, le=255)] = 0
    seconds: _Seconds = 0


class PodRule(BaseModel):
    """How the containers that match behave. Where several rules match, a later one overrides an earlier one.

    Without a rule, an init container or a Job's container exits 0 at once, and any other runs until deleted.

    Attributes:
        pod: Matches the pod's name, with `*` and `?` as wildcards.
        labels: Matches pods that have all these labels.
        container: Matches the container's name, with wildcards.
        image: Matches the container's image, with wildcards.
        env: Matches containers that have all these variables.
        exit_codes: The code of each attempt; the last one repeats. A Job's failed pods count as attempts.
        seconds: How long each attempt runs.
        hold: The container keeps running for as long as this rule is there.
        reboot: The first attempt reboots the node, and ends as the node's kind of reboot has it. `exit_codes`
            applies after that.
        reboot_marker: A file on the host that a reboot leaves. A later pod that finds it does not reboot.
        creates: A folder that the container leaves on the host when it succeeds.
        needs: A folder of the host without which the container exits with 1. A `hostPath` volume of the type
            `DirectoryOrCreate` makes one too. In these three, `$NAME` stands for a variable of the container,
            and `$1` for its first argument.
        pull_fails: The container waits in ImagePullBackOff for as long as this rule is there.
        refuse: The pod fails before it starts, with this reason, such as "OutOfcpu".
        stop_seconds: How long the pod takes to end once it is deleted, up to its grace period.
        job_backoff: If false, a failed pod dates its end an hour back, so its Job replaces it without delay.
        log: What the container prints.
        commands: What `kube.exec` gets for each command line, which may have wildcards: a dict of `stdout`,
            `stderr`, `exit_code` and `seconds`. Any other command fails.
    """

    model_config = _CONFIG

    pod: str = "*"
    labels: dict[str, str] = {}
    container: str = "*"
    image: str = "*"
    env: dict[str, str] = {}

    exit_codes: list[Annotated[int, Field(ge=0, le=255)]] = []
    seconds: _Seconds = 0
    hold: bool = False
    reboot: bool = False
    pull_fails: bool = False
    refuse: str = ""
    stop_seconds: _Seconds = 0
    job_backoff: bool = True
    log: str = ""
    commands: dict[str, _Command] = {}
    reboot_marker: str = ""
    creates: str = ""
    needs: str = ""


_RULES = TypeAdapter(tuple[PodRule, ...])
_NO_RULE = PodRule()


def write_rules(rules: Iterable[PodRule]) -> str:
    return _RULES.dump_json(tuple(rules), exclude_unset=True).decode()


@functools.lru_cache(maxsize=256)
def read_rules(text: str) -> tuple[tuple[PodRule, ...], str]:
    """The rules in an annotation, and a receipt that says how it was read. Invalid text gives no rules."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    try:
        return _RULES.validate_python(yaml.load(text, Loader) or ()), f"{digest} accepted"
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'the list of rules'}: {first['msg']}"
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
    return (), f"{digest} ignored: {problem:.300}"


def rule_for(rules: Iterable[PodRule], pod: Json, container: Json) -> PodRule:
    """All the rules that match a container, merged into one."""
    merged = _NO_RULE
    for rule in rules:
        if _matches(rule, pod, container):
            merged = merged.model_copy(update={name: getattr(rule, name) for name in rule.model_fields_set})
    paths = {name: path for name in ("reboot_marker", "creates", "needs") if (path := getattr(merged, name))}
    return (
        merged.model_copy(update={k: _expanded(v, container) for k, v in paths.items()}) if paths else merged
    )


def _expanded(path: str, container: Json) -> str:
    values = {each["name"]: each.get("value", "") for each in container.get("env", ())}
    values |= {str(number): value for number, value in enumerate(container.get("args", ()), 1)}
    return re.sub(r"\$(\w+)", lambda found: values.get(found[1], ""), path)


def _matches(rule: PodRule, pod: Json, container: Json) -> bool:
    return (
        fnmatchcase(pod["metadata"]["name"], rule.pod)
        and fnmatchcase(container["name"], rule.container)
        and fnmatchcase(container["image"], rule.image)
        and rule.labels.items() <= labels_of(pod).items()
        and rule.env.items() <= {(v["name"], v.get("value", "")) for v in container.get("env", ())}
    )
