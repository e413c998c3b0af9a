import typing

from pydantic import BaseModel

from kvscope_runtime.contract import features
from kvscope_runtime.contract.bundle import Amount, Budget, Bundle
from kvscope_runtime.contract.pod import PodReport

FIRST_FIELDS = {
    "Bundle": """
        format serial issued_at namespace name version served_names control_token key_salt max_policy_age
        eviction public_share scopes tenants gateways key_sets adapters public_prefixes
    """,
    "Version": "number identity model_revision model tokenizer chat_template",
    "File": "path size sha256 ref",
    "Scope": "kind policy epoch basis secret rotate_every budget",
    "Budget": "guaranteed limit max_wait",
    "Amount": "share tokens",
    "Tenant": "uid scope keys tokens external_ids",
    "TokenRule": "issuer audience key_set claims",
    "Gateway": "name keys tokens tenant_header principal_header tenants",
    "Adapter": "name uid served_names tenants revisions active",
    "AdapterRevision": "digest revision",
    "PublicPrefix": "name system tools",
}


def unmarked(annotation):
    for argument in typing.get_args(annotation):
        yield from unmarked(argument)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            needs = {mark.feature for mark in field.metadata if isinstance(mark, features.Needs)}
            if name in FIRST_FIELDS.get(annotation.__name__, "").split():
                yield from unmarked(field.annotation)
            elif not needs or not needs <= set(features.ALL) - set(features.FIRST_RELEASE):
                yield f"{annotation.__name__}.{name}"


def test_every_bundle_field_that_the_first_runtime_ignores_names_a_feature_that_it_lacks():
    class Later(Budget):
        novelty: int = 0

    # These two only limit tiers, and a runtime without tiers does not start where there is one.
    assert list(unmarked(Bundle)) == ["Budget.offload", "Budget.max_tier"]
    assert "Later.novelty" in unmarked(Later)


def test_only_a_field_that_is_set_needs_its_feature():
    assert list(features.needed_by(Budget())) == []
    assert list(features.needed_by(Budget(limit=Amount(share=0.5)))) == ["budgets"]


def test_a_pod_that_reports_no_features_has_those_of_the_first_release():
    assert PodReport.model_validate_json('{"serial": 1}').features == features.FIRST_RELEASE
