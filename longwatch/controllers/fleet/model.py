"""The FleetRollout. `longwatch crd longwatch.controllers.fleet:FleetRollout` prints its CRD."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from longwatch.kube import Column, Condition, Json, Kind, Model, Resource

FLEET_ROLLOUT = Kind("fleet.longwatch/v1alpha1", "FleetRollout", "fleetrollouts")

State = Literal["complete", "running", "waiting", "awaiting-approval", "halted", "invalid"]
ClusterState = Literal["pending", "interrupted", "running", "failed", "done"]


class _Strict(Model):
    # The API server would drop a misspelt `approval`, so it is kept for the controller to refuse.
    model_config = ConfigDict(extra="allow")


class Wave(_Strict):
    name: str = Field(pattern="^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")
    selector: Json = Field(description="A label selector for the ClusterProfiles of this namespace.")
    max_concurrent: int = Field(default=1, ge=1, le=1000, description="Clusters that are under way at once.")
    soak: str = Field(default="0s", description="How long each cluster's nodes must stay Ready, such as 48h.")
    approval: bool = Field(default=False, description="Wait for `longwatch fleet approve` before it starts.")


class Spec(_Strict):
    template: Json = Field(description="The NodeWright or Skyhook to make on each cluster.")
    waves: list[Wave] = Field(min_length=1, max_length=64, description="Each waits for all before it.")
    exclude: list[Annotated[str, Field(pattern="^[-.a-z0-9]+$")]] = Field(
        default_factory=list, description="The names of profiles to leave out."
    )


class ClusterStatus(Model):
    name: str
    uid: str = Field(description="That of the profile. A new profile is a new cluster.")
    state: ClusterState
    message: str = ""


class WaveStatus(Model):
    name: str
    state: State | Literal["pending"]
    clusters: list[ClusterStatus] = Field(default_factory=list)


class Delivery(Model):
    receipt: str = Field(description="The run and the profile's uid.")
    uid: str
    generation: int
    had_finalizer: bool


class Status(Model):
    observed_generation: int = 0
    run: int = Field(default=0, description="The generation that brought this template.")
    template_hash: str = ""
    state: Annotated[State, Column("State")] = "waiting"
    done: Annotated[str, Column("Done")] = ""
    message: str = ""
    waves: list[WaveStatus] = Field(default_factory=list)
    left_alone: list[str] = Field(default_factory=list, description="The profiles that are in no wave.")
    deliveries: dict[str, Delivery] = Field(
        default_factory=dict, description="The object that was written to each cluster that is under way."
    )
    conditions: list[Condition] = Field(default_factory=list)


class FleetRollout(Resource):
    """Takes one NodeWright or Skyhook through the clusters of its namespace, in waves."""

    spec: Spec
    status: Status = Status()
