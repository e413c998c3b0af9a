"""The admission policy that is installed with the CRDs.

A client-side `kubectl apply` drops nulls before it sends an object. They remain only in its record of the
file, an annotation, which a CRD's own rules cannot read.
"""

from typing import Any

from kvscope.api import names
from kvscope.api.adapter import Adapter
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.sharing_policy import SharingPolicy

NAME = f"selectors.{names.GROUP}"

# The record is compact JSON with sorted keys, and a selector's objects nest two deep.
_FLAT = r'"([^"\\]|\\.)*"|[^"{}]'
_NULL = rf'"tenantSelector":(\{{({_FLAT}|\{{({_FLAT})*\}})*(\{{({_FLAT})*)?)?null'
# A public prefix's tools may use the same word.
_NULL_IN_GATEWAY = rf'"tenantHeader":"[^"]*",{_NULL}'


def admission_policy() -> list[dict[str, Any]]:
    """The policy and its binding."""
    record = f"metadata.?annotations[?'{names.LAST_APPLIED}'].orValue('')"
    rule = {
        "apiGroups": [names.GROUP],
        "apiVersions": [names.VERSION],
        "operations": ["CREATE", "UPDATE"],
        "resources": [kind.plural for kind in (Adapter, CacheNamespace, SharingPolicy)],
        "scope": "Namespaced",
    }
    pattern = f"request.kind.kind == 'CacheNamespace' ? r'{_NULL_IN_GATEWAY}' : r'{_NULL}'"
    policy = {
        "failurePolicy": "Fail",
        # With the API server's defaults, which GitOps tools would otherwise show as drift.
        "matchConstraints": {
            "resourceRules": [rule],
            "matchPolicy": "Equivalent",
            "namespaceSelector": {},
            "objectSelector": {},
        },
        # What is already stored can still be annotated, scaled and deleted.
        "matchConditions": [
            {"name": "applied", "expression": f"oldObject == null || oldObject.{record} != object.{record}"}
        ],
        "validations": [
            {
                "expression": f"!object.{record}.matches({pattern})",
                "message": "the applied file has a null in a tenantSelector, as an unset template value "
                "renders; give it a value, or leave it out (kvscope validate names the line)",
            }
        ],
    }
    specs = {
        "ValidatingAdmissionPolicy": policy,
        "ValidatingAdmissionPolicyBinding": {"policyName": NAME, "validationActions": ["Deny"]},
    }
    return [
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": NAME},
            "spec": spec,
        }
        for kind, spec in specs.items()
    ]
