"""The Tenant kind, and the credentials that it shares with gateways."""

from typing import Annotated

from pydantic import Field

from kvscope.api.base import ApiModel, Name, Rule, Text, matching
from kvscope.api.common import Column, Enforcement, Erasure, Reference, Resource, Status

HttpsUrl = Annotated[Text, matching(r"https://[^\s@]+", "must be an https:// URL without credentials")]


class ApiKeys(ApiModel):
    secret_ref: Reference
    """A Secret in which each entry is one principal's key."""


class ServiceAccount(ApiModel):
    namespace: Name | None = None
    """The ServiceAccount's namespace; this object's by default."""
    name: Name
    """The ServiceAccount's name."""
    audience: Text = "kvscope"
    """The audience of the projected token."""


class Oidc(ApiModel):
    issuer: HttpsUrl
    """The token's `iss`. Keys are found by OIDC discovery there, unless `jwksUri` or `jwks` is set."""
    audience: Text
    """A value that the token's `aud` must hold."""
    claims: dict[str, str] = Field({}, max_length=16)
    """Claims that must equal these values, or hold them when they are lists."""
    nested_claims: bool = False
    """Also read a dotted name in `claims`, such as `realm_access.roles`, as a path into the token."""
    space_separated_claims: tuple[Text, ...] = Field((), max_length=16)
    """Those of `claims`, such as `scope`, whose value may be one of several words."""
    jwks_uri: HttpsUrl | None = None
    """Where the issuer's keys are."""
    jwks: Annotated[str, Field(max_length=32768)] | None = None
    """The issuer's public keys as JWK Set JSON, for a cluster that cannot reach it."""
    cert_secret_ref: Reference | None = None
    """A Secret whose `ca.crt` holds the certificates to trust when fetching keys."""


_ONE_KEY_SOURCE = Rule(
    "!(has(self.jwks) && has(self.jwksUri))",
    lambda o: o.jwks is None or o.jwks_uri is None,
    "set jwks or jwksUri, not both",
)
_SPLITS_ITS_CLAIMS = Rule(
    "!has(self.spaceSeparatedClaims)"
    " || self.spaceSeparatedClaims.all(name, name != 'sub' && has(self.claims) && name in self.claims)",
    lambda o: all(name != "sub" and name in o.claims for name in o.space_separated_claims),
    "spaceSeparatedClaims may list only names in claims, and never sub",
)


class Credentials(ApiModel):
    api_keys: tuple[ApiKeys, ...] = Field((), max_length=64)
    """API keys, sent as `Authorization: Bearer` or `x-api-key`."""
    service_accounts: tuple[ServiceAccount, ...] = Field((), max_length=64)
    """Kubernetes ServiceAccounts, which send a projected token."""
    oidc: tuple[Annotated[Oidc, _ONE_KEY_SOURCE, _SPLITS_ITS_CLAIMS], ...] = Field((), max_length=16)
    """OIDC tokens; each subject is one principal."""


class TenantSpec(Credentials):
    external_ids: tuple[Annotated[str, Field(max_length=253, pattern=r"^[!-+\--~]+$")], ...] = Field(
        (), max_length=64, alias="externalIDs"
    )
    """Other names by which a gateway may name this Tenant: printable ASCII without spaces or commas."""
    suspend: bool = False
    """Refuse this Tenant's callers and retire the state that it could reuse."""


class TenantStatus(Status):
    principals: int = 0
    """The API keys and token rules in force."""
    epoch: str | None = None
    """Changes with each `kvscope.dev/rotate` request on this Tenant."""
    last_handled_rotate: str | None = None
    """The `kvscope.dev/rotate` annotation that was last acted on."""
    enforced: Enforcement | None = None
    """Present once every Ready pod enforces this Tenant's credentials and scopes."""
    erasure: Erasure | None = None
    """Whether the state that the last rotate request or suspension retired is overwritten."""


class Tenant(Resource):
    """A party that calls models, and how its principals prove who they are."""

    plural = "tenants"
    short_name = "kvt"
    columns = (
        Column("Principals", ".status.principals", "integer"),
        Column("Epoch", ".status.epoch"),
        Column("Enforced", ".status.enforced.at", "date", wide=True),
    )

    spec: TenantSpec = TenantSpec()
    """The Tenant's credentials."""
    status: TenantStatus = TenantStatus()
    """What is in force."""
