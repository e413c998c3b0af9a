from kvscope.api.tenant import Tenant
from kvscope.controllers.memory import compact


def tenant(name):
    keys = [{"secretRef": {"name": name}}]
    return Tenant.model_validate({"metadata": {"name": name}, "spec": {"apiKeys": keys}})


def test_compact_models_share_their_sets_and_mean_the_same():
    a, b = compact(tenant("a")), compact(tenant("b"))
    assert a.spec.api_keys[0].model_fields_set is b.spec.api_keys[0].model_fields_set
    assert (a, a.dump()) == (tenant("a"), tenant("a").dump())


def test_an_updated_copy_leaves_the_shared_set_alone():
    a, b = compact(tenant("a")), compact(tenant("b"))
    assert a.spec.model_copy(update={"suspend": True}).model_fields_set == {"api_keys", "suspend"}
    assert b.spec.model_fields_set == {"api_keys"}
