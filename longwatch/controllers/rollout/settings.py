"""The rollout controller's settings. Most stand for a setting of NVIDIA's operator."""

import re
from datetime import timedelta

from pydantic import Field, field_validator

from longwatch import Settings

NO_AGENT_IMAGE = "rollout needs --rollout-agent-image, such as ghcr.io/nvidia/nodewright/agent:v7.0.0"


class RolloutSettings(Settings):
    rollout_namespace: str = Field(
        "nodewright", description="The namespace for the stages' pods. It must admit privileged pods."
    )
    rollout_agent_image: str = Field("", description="NVIDIA's agent image, with a tag. Required.")
    rollout_pause_image: str = Field(
        "registry.k8s.io/pause:3.10", description="The main container of a Skyhook's pods."
    )
    rollout_image_pull_secret: str = Field("", description="A pull Secret in the rollout namespace.")
    rollout_copy_dir_root: str = Field("/var/lib/skyhook", description="The host's folder for packages.")
    rollout_agent_log_root: str = Field("/var/log/skyhook", description="The host's folder for agent logs.")
    rollout_runtime_required_taint: str = Field(
        "", description="The taint of new nodes. By default <API group>=runtime-required:NoSchedule."
    )
    rollout_reapply_on_reboot: bool = Field(False, description="Run a node's packages again after a reboot.")
    rollout_job_backoff_limit: int = Field(3, ge=0, description="How often a Job retries a failed stage.")
    rollout_job_stage_timeout: timedelta = Field(
        timedelta(hours=1), description="The time limit of a stage without a stageTimeout. 0 means none."
    )
    rollout_job_ttl_succeeded: timedelta = Field(
        timedelta(hours=1), description="How long a Job that succeeded is kept."
    )
    rollout_job_ttl_failed: timedelta = Field(
        timedelta(hours=24), description="How long a failed Job is kept. Its stage then runs again."
    )

    rollout_verify_reboot: bool = Field(
        True, description="Wait for a new boot ID. Turn it off only for an agent that reboots nothing."
    )
    rollout_prometheus_url: str = Field("", description="The Prometheus that answers `block-on` queries.")
    rollout_prometheus_token_file: str = Field("", description="A file with a bearer token for it.")
    rollout_prometheus_ca_file: str = Field("", description="A file with the authority of its certificate.")

    @field_validator("rollout_prometheus_url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if "@" in url:
            raise ValueError("it may hold no credentials; use --rollout-prometheus-token-file")
        return _matching(r"|https?://[^\s/?#]+(/[^\s?#]*)?", url, "a URL such as http://prometheus:9090")

    @field_validator("rollout_namespace")
    @classmethod
    def _check_namespace(cls, name: str) -> str:
        return _matching(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name, "the name of a namespace")

    @field_validator("rollout_agent_image")
    @classmethod
    def _check_agent_image(cls, image: str) -> str:
        if not image:
            raise ValueError(NO_AGENT_IMAGE)
        return _matching(r"\S+:[^\s/:]+", image, "an image with a tag")

    @field_validator("rollout_copy_dir_root", "rollout_agent_log_root")
    @classmethod
    def _check_folder(cls, path: str) -> str:
        # A stage's first container expands the package folder in a shell.
        return _matching(
            r"(/[A-Za-z0-9._-]+)+", path, "an absolute path of letters, digits, '.', '_' and '-'"
        )

    @field_validator("rollout_runtime_required_taint")
    @classmethod
    def _check_taint(cls, taint: str) -> str:
        pattern = r"|[A-Za-z0-9][-\w./]*(=[-\w.]*)?:(NoSchedule|PreferNoSchedule|NoExecute)"
        return _matching(pattern, taint, "a taint such as example.com=new:NoSchedule")


def _matching(pattern: str, text: str, what: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError(f"{text!r} is not {what}")
    return text
