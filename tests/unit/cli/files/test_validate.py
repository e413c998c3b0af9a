import json
import os
import subprocess
import sys

import pytest

from kvscope.cli.files import documents
from kvscope.sandbox.resources import resource
from kvscope_runtime.contract import engine_releases
from tests.support.cli import kvscope

FILE = """\
apiVersion: kvscope.dev/v1alpha1
kind: Tenant
metadata:
  name: acme
---
apiVersion: kvscope.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: shared
spec:
  cacheNamespaceRef:
    name: chat
  tenants: [acme]
"""
OBJECTS = ["Tenant acme", "SharingPolicy shared"]
OTHERS = "apiVersion: example.com/v1\nkind: Tenant\nspec: {owners: []}\n---\n- a list\n---\nreplicas: 2\n"


def validate(text, *, code=0):
    return json.loads(kvscope("validate", "-f", "-", "-o", "json", stdin=text, code=code).stdout)


def problems(text):
    return [(p["line"], p["field"], p["message"]) for p in validate(text, code=1)["problems"]]


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n"),
        "\ufeff" + FILE,
        FILE.encode("utf-16"),
        "\n\n# a comment\n---\n" + FILE.replace("\n", "  \n\n") + "---\n---\n",
        FILE.rstrip(),
        f"{OTHERS}---\n{FILE}",
        FILE + "  budget:\nstatus: {members: 3}\n",
    ],
    ids=["crlf", "bom", "utf-16", "blank lines", "no last newline", "other kinds", "empty field and status"],
)
def test_files_as_people_save_them(saved):
    assert validate(saved)["objects"] == OBJECTS


def tenant_with(note):
    return resource("Tenant", "acme") | {"metadata": {"name": "acme", "annotations": {"note": note}}}


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_json(escaped, encoding):
    given = tenant_with('\N{ROCKET} \x7f \x85 \u2028 \ufffe " \\ ]}') | {
        "k" * 2000: [1e3, -2, None, True, "<<"]
    }
    text = json.dumps(given, ensure_ascii=escaped, indent=1, separators=(",", "\r\n:"))
    assert [each.content for each in documents.parse("x", (text * 2).encode(encoding))] == [given, given]


def test_half_an_emoji_is_replaced_and_a_mistake_after_one_has_its_line(tmp_path):
    (found,) = documents.parse("x", json.dumps(tenant_with("\ud83d")).encode())
    assert found.content == tenant_with("\N{REPLACEMENT CHARACTER}")
    (problem,) = documents.parse("x.json", b'{"a": "\\ud83d\\ude80",\n"b": 1\n"c": 2}')
    assert (problem.line, "Expecting ','" in problem.message) == (3, True)


@pytest.mark.parametrize(
    "value",
    [
        '!!int ""',
        "!!int x",
        '!!float ""',
        '!!bool ""',
        "!!timestamp x",
        "!!binary é",
        "!!map x",
        "0x_",
        "9" * 5000,
    ],
    ids=lambda value: value[:16],
)
def test_a_value_that_does_not_fit_its_type_is_named_by_its_line(value):
    assert [line for line, *_ in problems(f"{FILE}  priority: {value}\n")] == [14]


def test_no_mapping_is_searched_anew_for_each_problem(monkeypatch):
    children, walked = documents._children, []
    monkeypatch.setattr(documents, "_children", lambda node: walked.append(len(node.value)) or children(node))
    found = problems(FILE + "".join(f"  k{n}: 1\n" for n in range(500)))
    assert [line for line, *_ in found] == list(range(14, 514))
    assert sum(walked) < 20 * 500


def test_an_ascii_locale(tmp_path):
    (tmp_path / "é.yaml").write_text(FILE.replace("name: acme", "name: café"), encoding="utf-8")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "kvscope", "validate", "-f", tmp_path], capture_output=True, env=env
    )
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb".yaml:4: Tenant caf\xe9: metadata.name" in done.stdout


def test_a_list_in_json_with_tabs_names_the_items_line():
    items = [{"apiVersion": "kvscope.dev/v1alpha1", "kind": "Tenant", "metadata": {"name": n}} for n in "aB"]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent="\t")
    result = validate(text, code=1)
    assert result["objects"] == ["Tenant a"]
    assert '"B"' in text.splitlines()[result["problems"][0]["line"] - 1]


def test_folders_are_read_with_their_subfolders_and_each_file_once(tmp_path):
    tenant, policy = FILE.split("---\n")
    for name, text in {"a.yaml": tenant, "sub/b.YML": policy, "README.md": "*", ".git/c.yaml": "{"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert kvscope("validate", "-f", tmp_path, "-f", tmp_path / "a.yaml").stdout == "2 objects valid.\n"


def test_a_problem_names_file_line_object_field_and_remedy(tmp_path):
    (tmp_path / "policy.yaml").write_text(FILE + "  scoop: Group\n")
    assert kvscope("validate", "-f", tmp_path, code=1).stdout.splitlines() == [
        f"{tmp_path}/policy.yaml:14: SharingPolicy shared: spec.scoop: unknown field; did you mean scope?",
        "1 problem; 1 object valid.",
    ]


def test_every_problem_is_reported_once():
    found = problems(FILE + "  priority: '1'\n  budget: {limit: 120%}\n  rotate_every: 1h\n  scope: group\n")
    assert [(line, field) for line, field, _ in found] == [
        (14, "spec.priority"),
        (15, "spec.budget.limit"),
        (16, "spec.rotate_every"),
        (17, "spec.scope"),
    ]
    assert found[1][2] == "must be a share from 0% to 100%, or a number of tokens"


def test_a_repeat_is_ambiguous_but_overriding_a_merge_is_not():
    assert problems(FILE + "  tenants: [other]\n") == [(14, "spec.tenants", "is given twice; keep one")]
    assert "is also document 1 of stdin" in problems(f"{FILE}---\n{FILE}")[0][2]
    assert validate(FILE + "  <<: {tenants: [other], priority: 1}\n")["valid"]


def test_a_near_miss_is_not_skipped_as_another_projects():
    assert problems(FILE.replace("kvscope.dev/v1alpha1", "kvscope.io/v1", 1))[0][1] == "apiVersion"
    assert "did you mean Tenant?" in problems(FILE.replace("Tenant", "Tennant"))[0][2]


def test_an_abbreviated_flag_is_refused_as_the_operator_would():
    spec = {"modelRef": {"name": "m"}, "engine": {"args": ["--kv-transfer={}"]}}
    cache = {"apiVersion": "kvscope.dev/v1alpha1", "kind": "CacheNamespace", "metadata": {"name": "c"}}
    ((_, field, message),) = problems(json.dumps(cache | {"spec": spec}))
    assert field == "spec.engine.args"
    assert message.startswith("remove --kv-transfer")


def test_a_secret_without_the_label_is_a_warning():
    secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\nstringData: {a: b}\n---\n"
    tenant = FILE.replace("---", "spec: {apiKeys: [{secretRef: {name: keys}}]}\n---")
    assert "cannot read it without the label" in validate(secret + tenant)["warnings"][0]["message"]


@pytest.mark.parametrize("entry", ["stringData: {a: hunter2: b}", "data: {a: hunter2!}", "data: [hunter2]"])
def test_no_message_quotes_a_secret(entry):
    text = f"apiVersion: v1\nkind: Secret\nmetadata: {{name: keys}}\n{entry}\n"
    result = kvscope("validate", "-f", "-", stdin=text, code=1)
    assert result.stdout.startswith("stdin:4: ")
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    "text",
    [
        "[" * 5000,
        "a: &a [*a]",
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "name: caf\xe9\n".encode("latin-1"),
        "a: !!int x",
        "a: !!python/name:os.getcwd ''",
        "{{ .Values.name }}: 1",
    ],
    ids=["deep", "circular", "aliases", "latin-1", "tag", "python", "template"],
)
def test_what_is_not_yaml_is_one_problem(text):
    ((_, _, message),) = problems(text)
    assert message.startswith("not YAML or JSON: ")


def test_what_an_editor_hides_is_named():
    assert problems(FILE.replace("  name: acme", "\tname: acme"))[0][2].endswith("not tabs")
    assert "no-break space" in problems(FILE.replace("kind: T", "kind:\u00a0T"))[0][2]


def test_nothing_to_check_does_not_pass(tmp_path):
    assert "hold no object" in kvscope("validate", "-f", "-", stdin=OTHERS, code=2).stderr
    assert "No such file" in kvscope("validate", "-f", tmp_path / "typo.yaml", code=2).stderr


def test_text_from_files_is_neither_markup_nor_escapes():
    printed = kvscope("validate", "-f", "-", stdin=FILE + '  "[/bold]:smile:\\e[2J\\n": 1\n', code=1).stdout
    assert r"spec.[/bold]:smile:\x1b[2J\n: unknown field" in printed


def places(value):
    """Each container in a document, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("stray", [None, True, -1, 0.5, "", [], [None], {}, {"name": []}])
def test_no_value_in_any_place_is_a_crash(stray):
    spec = {
        "modelRef": {"name": "m"},
        "engine": {"args": ["--seed=1"], "env": [{"name": "A", "value": "b"}], "maxLoraRank": 8},
        "gateways": [{"apiKeys": [{"secretRef": {"name": "k"}}], "tenantHeader": "X", "tenantSelector": {}}],
        "rollout": {"maxSurge": 1},
    }
    metadata = {"name": "c", "labels": {"a": "b"}}
    cache = {
        "apiVersion": "kvscope.dev/v1alpha1",
        "kind": "CacheNamespace",
        "metadata": metadata,
        "spec": spec,
    }
    documents = []
    for container, key in list(places(cache)):
        kept, container[key] = container[key], stray
        documents.append(json.dumps(cache))
        container[key] = kept
    result = validate("\n---\n".join(documents), code=1)
    judged = len({problem["document"] for problem in result["problems"]}) + len(result["objects"])
    assert judged + result["skipped"] == len(documents)


NGRAM = {"method": "ngram", "numTokens": 3}
UNPINNED_DRAFTS = [
    ['--speculative-config={"method": "eagle3", "model": "org/draft"}'],
    ["--speculative_config", '{"mod\\u0065l": "/models/draft"}'],
    ['--speculative-conf={"model": "draft"}'],
    ["--speculative-config.model", "org/draft"],
    ["--speculative-config.model+=org/draft"],
    ["--speculative-config.subfolder=../other"],
    ["--spec-model=org/draft", "--spec-method=eagle"],
    ["--spec-mod", "org/draft"],
    ["--speculative-model=org/draft"],
]


def with_engine(**engine):
    spec = {"modelRef": {"name": "m"}, "engine": engine}
    return json.dumps(resource("CacheNamespace", "chat", **spec))


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"args": ["--enable-prompt-embeds"]}, "own template or tensors"),
        ({"args": ["--trust-request-chat-template"]}, "own template or tensors"),
        ({"args": ["--disable-prefix-caching"]}, "set by kvscope"),
        ({"args": ["--disable-lora"]}, "field of its own"),
        *(({"args": args}, "name that in engine.speculative.modelRef") for args in UNPINNED_DRAFTS),
        ({"args": ["--seed=1", "-sc", '{"model": "org/draft"}']}, "long form"),
        ({"speculative": NGRAM, "args": ["--spec-tokens=2"]}, "sets the speculative option num_spec"),
        ({"speculative": NGRAM | {"method": "draft_model"}}, "needs a draft"),
        ({"speculative": NGRAM | {"modelRef": {"name": "d"}}}, "uses no draft"),
        ({"speculative": NGRAM | {"method": "suffix"}}, "other tenants' responses"),
        ({"maxModelLen": "1.5K"}, "or auto"),
        ({"maxModelLen": "0k"}, "that is 0 tokens"),
        ({"maxModelLen": "2G"}, "give 1 to"),
        ({"args": ["--enable-prompt-token-ids"]}, "around the gate"),
        ({"args": ["--enable-prefix-caching", "false"]}, "set by kvscope"),
        ({"image": "vllm/vllm-openai:v0.11.0"}, "does not run on this vLLM release"),
    ],
)
def test_what_a_pod_would_refuse_is_refused_here(engine, cause):
    [(_, field, message)] = problems(with_engine(**engine))
    assert field.startswith("spec.engine.")
    assert cause in message


def test_a_release_that_is_known_to_be_bad_is_refused(monkeypatch):
    monkeypatch.setitem(engine_releases.KNOWN_BAD, "0.35.1", "it drops salts")
    assert validate(with_engine(image="vllm/vllm-openai:v0.35.0"))["valid"]
    assert problems(with_engine(image="vllm/vllm-openai:v0.35.1-cu130"))[0][1] == "spec.engine.image"


@pytest.mark.parametrize(
    ("engine", "warnings"),
    [
        ({"args": ["--enable-prefix-caching", "--no-enforce-eager", "--disable-chunked-prefill"]}, []),
        ({"args": ['--speculative-config={"model": "ngram", "num_speculative_tokens": 3}']}, []),
        (
            {
                "args": [
                    "--spec-method=custom_class",
                    "--spec-model=proposers.Mine",
                    "--chat-template=a.jinja",
                ]
            },
            [],
        ),
        ({"speculative": NGRAM, "args": ["--speculative-config.prompt_lookup_max=4"]}, []),
        (
            {"speculative": NGRAM | {"method": "eagle3"}},
            [("speculative", "eagle3/ in the Model's source.include")],
        ),
        ({"args": ["--seed=1", "--max_num_sqes", "4"]}, [("args[1]", "did you mean --max-num-seqs?")]),
        ({"env": [{"name": "VLLM_LOGING_LEVEL"}, {"name": "TZ"}]}, [("env[0]", "mean VLLM_LOGGING_LEVEL?")]),
        ({"image": "vllm/vllm-openai:v0.99.0"}, [("image", "will run as EngineUnreviewed")]),
    ],
)
def test_what_kvscope_has_never_heard_of_is_valid_with_a_warning(engine, warnings):
    found = validate(with_engine(**engine))["warnings"]
    assert [each["field"] for each in found] == [f"spec.engine.{field}" for field, _ in warnings]
    assert all(each["message"].endswith(end) for each, (_, end) in zip(found, warnings, strict=True))
