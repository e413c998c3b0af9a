"""The operator's settings, each read from the variable KVSCOPE_<NAME>."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvscope.plan.core.world import Defaults


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KVSCOPE_", str_strip_whitespace=True)

    operator_namespace: str = "kvscope-system"
    """Holds the root key and the Lease."""
    watch_namespaces: Words = ()
    """Empty for the whole cluster."""
    runtime_image: str = Field(min_length=1)
    """The kvscope image that pods and Jobs run; usually the operator's own."""
    engine_image: str = "docker.io/vllm/vllm-openai:v0.36.0"
    router_image: str = Defaults.router_image
    assigned_users: bool | None = None
    """Whether the cluster gives pods their user and group. By default, whether it is OpenShift."""
    allowed_endpoints: Words = ("*",)
    """`host[:port]` patterns of the hubs, registries, stores and issuers that users may name."""
    plain_http_registries: Words = ()
    """`host:port` of engine image registries without TLS."""
    http_address: str = Field("0.0.0.0:8080", pattern=r"^.*:[0-9]{1,5}$")
    leader_election: bool = True
    """Turn it off only where two operators can never run at once: they would undo each other's rolls."""
    lease_seconds: int = Field(30, ge=5)
    """How long a standby waits for a silent leader, which stops by itself after two thirds of it."""
    resync_seconds: float = Field(60.0, ge=1)
    """How often everything is read again, in case a watch has missed something."""
    log_format: Literal["json", "text"] = "json"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def defaults(self) -> Defaults:
        return Defaults(self.engine_image, self.runtime_image, bool(self.assigned_users), self.router_image)
