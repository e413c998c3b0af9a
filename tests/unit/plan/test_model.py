"""Random edits to all five kinds, with lost writes, against an independent model of the design's rules."""

import itertools
import random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from kvscope.sandbox.resources import policy, resource, secret
from kvscope_runtime.gate.access.policy import Policy
from tests.support.callers import salt_of
from tests.support.simulation import Simulation

TENANTS, POLICIES, KEYS = "abc", "pqr", [f"key-number-{n:08}" for n in range(7)]
tenants, policies = st.sampled_from(TENANTS), st.sampled_from(POLICIES)
orgs = st.sampled_from(["x", "y"])


class Design:
    """Shares no code with the operator. It gives each caller a word for the state that it may reuse."""

    def __init__(self):
        self.tenants, self.policies = {}, {}
        self.everything = 0
        """Rises when all state is retired."""
        self.governors = {}
        self.rotations = dict.fromkeys(TENANTS, 0)
        """Those that have reached each Tenant through a policy."""

    def take_effect(self):
        """A move keeps a Tenant's state, unless it brings it under a rotate request that is news."""
        governors = {name: key for name in self.tenants if (key := self.governing(name)[0])}
        for name, key in governors.items():
            is_news = self.policies[key]["life"] not in self.governors.values()
            self.rotations[name] += is_news and self.policies[key]["life"] < 0
        self.governors = {name: self.policies[key]["life"] for name, key in governors.items()}

    def governing(self, name):
        tenant = self.tenants[name]
        claims = {k: p for k, p in self.policies.items() if name in p["names"] or p["org"] == tenant["org"]}
        if tenant["suspend"] or not claims:
            return None, None
        top = [
            k for k in sorted(claims) if claims[k]["priority"] == max(p["priority"] for p in claims.values())
        ]
        for scope in ("None", "Principal", "Tenant", "Group"):
            for key in top:
                if claims[key]["scope"] == scope:
                    return key, "Tenant" if scope == "Group" and len(top) > 1 else scope
        raise AssertionError

    def state(self, key):
        holders = [(n, entry) for n, t in self.tenants.items() for entry, k in t["keys"].items() if k == key]
        if len(holders) != 1:
            return 401
        name, principal = holders[0]
        governor, scope = self.governing(name)
        if scope is None:
            return 403
        if scope == "None":
            return None
        members = [n for n in sorted(self.tenants) if self.governing(n) == (governor, scope)]
        lives = tuple(self.tenants[n]["life"] for n in (members if scope == "Group" else [name]))
        return (
            self.everything,
            self.policies[governor]["life"] if scope == "Group" else self.rotations[name],
            scope,
            lives,
            scope == "Principal" and principal,
        )


class Edits(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim = Simulation().serve(engine={"maxLoras": 1}).delete("SharingPolicy", "everyone")
        self.design = Design()
        self.count = itertools.count(1)
        self.losses = random.Random(0)
        self.version = 1
        self.salts, self.secrets, self.retired, self.callers = {}, set(), set(), {}
        for index, name in enumerate(TENANTS):
            self.put_tenant(name, "x", False, KEYS[2 * index : 2 * index + 2])
        self.put_policy("p", set(), "x", "Group", 0)

    @rule(name=tenants, org=orgs, suspend=st.sampled_from([False] * 3 + [True]))
    def edit_tenant(self, name, org, suspend):
        index = TENANTS.index(name)
        self.put_tenant(name, org, suspend, KEYS[2 * index : 2 * index + 2])

    @rule(name=tenants, keys=st.lists(st.sampled_from(KEYS), max_size=2))
    def edit_keys(self, name, keys):
        self.put_tenant(name, "x", False, keys)

    def put_tenant(self, name, org, suspend, keys):
        entries = {f"user{index}": key for index, key in enumerate(keys)}
        spec = resource("Tenant", name, apiKeys=[{"secretRef": {"name": name}}], suspend=suspend)
        self.sim.apply(secret(name, **entries))
        self.put(self.design.tenants, spec, {"org": org}, org=org, suspend=suspend, keys=entries)

    @rule(
        name=policies,
        names=st.sets(tenants),
        org=orgs,
        scope=st.sampled_from(["Group", "Group", "Tenant", "Principal", "None"]),
        priority=st.integers(0, 1),
    )
    def put_policy(self, name, names, org, scope, priority):
        selector = {"matchLabels": {"org": org}}
        spec = policy(
            name, cache="chat", tenants=sorted(names), tenantSelector=selector, scope=scope, priority=priority
        )
        self.put(self.design.policies, spec, {}, names=names, org=org, scope=scope, priority=priority)

    def put(self, known, manifest, labels, **facts):
        name = manifest["metadata"]["name"]
        old = self.sim.objects.get((manifest["kind"], name), {"metadata": {}})["metadata"]
        manifest["metadata"] |= {"labels": labels, "annotations": old.get("annotations", {})}
        self.sim.apply(manifest)
        known[name] = {"life": known[name]["life"] if name in known else next(self.count), **facts}

    @rule(name=tenants | policies, action=st.sampled_from(["delete", "rotate"]))
    def retire(self, name, action):
        kind, known = (
            ("Tenant", self.design.tenants) if name in TENANTS else ("SharingPolicy", self.design.policies)
        )
        if name in known and action == "delete":
            self.sim.delete(kind, name)
            del known[name]
        elif name in known:
            known[name]["life"] = -next(self.count)  # Negative once it has been asked to rotate.
            self.sim.annotate(kind, name, "rotate", str(known[name]["life"]))

    @rule(what=st.sampled_from(["weights", "engine", "rotate", "root key"]))
    def retire_everything(self, what):
        self.design.everything = number = next(self.count)
        self.version += what in ("weights", "engine")
        if what == "weights":
            self.sim.sources["hf://org/base"]["model.safetensors"] = str(number)
        elif what == "engine":
            self.sim.patch("CacheNamespace", "chat", spec={"engine": {"maxModelLen": number}})
        elif what == "rotate":
            self.sim.annotate("CacheNamespace", "chat", "rotate", str(number))
        else:
            self.sim.root_key = f"{number:032}".encode()

    @rule(org=st.none() | orgs, weights=st.sampled_from("12"))
    def put_adapter(self, org, weights):
        self.sim.sources["hf://org/lora"] = {"adapter_model.safetensors": weights}
        selector = {"tenantSelector": {"matchLabels": {"org": org}}} if org else {}
        self.sim.apply(
            resource(
                "Adapter", "lora", modelRef={"name": "base"}, source={"uri": "hf://org/lora"}, **selector
            )
        )
        self.callers = {"org": org}

    @rule()
    def edit_what_does_not_matter(self):
        self.sim.sources["hf://org/base"]["README.md"] = str(number := next(self.count))
        self.sim.patch("CacheNamespace", "chat", spec={"resources": {"limits": {"cpu": number}}})

    @invariant()
    def reuse_follows_the_design(self):
        self.design.take_effect()
        for _ in range(3):
            self.sim.step(survives=lambda: self.losses.random() < 0.5)
        gate = Policy(self.sim.settle().bundles().bundle)
        assert gate.bundle.version.number == self.version

        salts = {}
        for key in KEYS:
            state, salt = self.design.state(key), salt_of(gate, key)
            if state in (401, 403):
                assert salt == state
            elif state is None:
                assert isinstance(salt, str) and salt != salt_of(gate, key)
            else:
                assert salts.setdefault(state, salt) == salt, "callers of one scope share"
                assert self.salts.get(state, salt) == salt, "an unchanged scope keeps its cache"
        assert len(set(salts.values())) == len(salts), "scopes do not share"
        old_states = {salt: state for state, salt in self.salts.items()}
        assert all(old_states.get(salt, state) == state for state, salt in salts.items()), "a change retires"
        self.salts = salts

        secrets = {scope.secret for scope in gate.bundle.scopes.values()}
        assert not secrets & self.retired, "no retired secret returns"
        self.retired |= self.secrets - secrets
        self.secrets = secrets

        for name, tenant in self.design.tenants.items():
            may_call = bool(self.callers) and self.callers["org"] in (None, tenant["org"])
            assert gate.adapter_names(name) == ["lora"] * may_call


TestEdits = Edits.TestCase
TestEdits.settings = settings(max_examples=20, stateful_step_count=20)
