"""The five kinds, in the order in which they depend on each other."""

from kvscope.api.adapter import Adapter
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import Resource
from kvscope.api.model import Model
from kvscope.api.sharing_policy import SharingPolicy
from kvscope.api.tenant import Tenant

KINDS: dict[str, type[Resource]] = {
    kind.__name__: kind for kind in (Model, Adapter, Tenant, SharingPolicy, CacheNamespace)
}
