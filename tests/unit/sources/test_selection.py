"""`subPath`, `include`, and the files that a model needs, on a hub and on a claim."""

import json
import pickle

import pytest

from kvscope_runtime.contract.files import damaged_files
from kvscope_runtime.contract.pod import ENV_CLAIMS_DIR, artifact_dir
from tests.support.models import tiny_adapter, tiny_model, write_files
from tests.support.sources import EXTRAS, NESTED, fails, fetched, resolved

MODEL = tiny_model()
WEIGHTS = MODEL["model.safetensors"]
PICKLE = pickle.dumps({})


@pytest.fixture(params=["hf", "pvc"])
def resolve(request, hub, tmp_path, monkeypatch):
    """Resolves a source that holds these files."""
    monkeypatch.setenv(ENV_CLAIMS_DIR, str(tmp_path))

    def run(files, **fields):
        if request.param == "pvc":
            write_files(tmp_path / "models", files)
            return resolved("pvc://models", **fields)
        hub.commit("org/model", files)
        return resolved("hf://org/model", endpoint=hub.url, **fields)

    return run


def paths(artifact):
    return {file.path for file in artifact.files}


def as_json(value):
    return json.dumps(value).encode()


def without(*names):
    return {name: data for name, data in MODEL.items() if name not in names}


def modules(**folders):
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in folders.items()
    ]
    return MODEL | {"modules.json": as_json([{"path": "", "type": "Transformer"}, *listed])}


def test_a_folder_is_the_same_content_as_its_files_alone(resolve, model_digest, tmp_path):
    artifact = resolve(NESTED, sub_path="models/small/")
    assert artifact.digest == model_digest
    assert fetched(tmp_path / "store", artifact) == MODEL
    assert resolve({}, sub_path="models/small/", previous=artifact).files == artifact.files


def test_patterns_and_the_marker_start_from_the_folder(resolve, tmp_path):
    fields = {"include": ["extra"], "exclude": ["chat_*"], "ready_marker": "READY"}
    artifact = resolve(NESTED | {"models/small/READY": b""}, sub_path="models/small", **fields)
    assert fetched(tmp_path / "store", artifact) == without("chat_template.jinja") | EXTRAS
    folder = write_files(artifact_dir(tmp_path / "store", artifact.digest), {"extra/more.safetensors": b"x"})
    assert damaged_files(folder, artifact.files) == ["extra/more.safetensors"]


def test_an_adapter_in_a_folder(resolve, tmp_path):
    files = MODEL | {f"sql/{name}": data for name, data in tiny_adapter().items()}
    assert fetched(tmp_path / "store", resolve(files, role="adapter", sub_path="sql")) == tiny_adapter()


@pytest.mark.parametrize(
    ("folder", "reason"),
    [
        ("models/smal", "NotFound"),
        ("..", "InvalidSource"),
        ("a/../..", "InvalidSource"),
        ("/a", "InvalidSource"),
    ],
)
def test_a_folder_must_be_inside_the_source(resolve, folder, reason):
    with fails(reason):
        resolve(NESTED, sub_path=folder)


def test_include_takes_no_pickle_under_any_name(resolve):
    files = MODEL | {"a/x.bin": PICKLE, "a/x.PT": PICKLE, "a/x.jsonl": b"{}", "a/README.md": b"hello"}
    assert paths(resolve(files, include=["*"])) == {*MODEL, "a/x.jsonl"}
    with fails("FileLeftOut", "'a/x.bin', which is a pickle"):
        resolve({}, include=["a/x.bin"])
    with fails("InvalidContent", "'a/x.dat' is a pickle"):
        resolve({"a/x.dat": PICKLE}, include=["a/"])


def test_a_pattern_that_takes_nothing_is_refused(resolve):
    with fails("IncompleteContent", "no file that matches 'tensor/'"):
        resolve(MODEL | {"tensors/a.safetensors": WEIGHTS}, include=["tensor/"])


DENSE = {"2_Dense/config.json": b"{}"}
INDEX = {"model.safetensors.index.json": as_json({"weight_map": {"a": "tensors/0.safetensors"}})}
# The files, what the message says, and the `include` that mends it.
LEFT_OUT = {
    "pickled layer": (
        modules(Dense="2_Dense") | DENSE | {"2_Dense/pytorch_model.bin": PICKLE},
        "'2_Dense/pytorch_model.bin', which is a pickle.*convert",
        None,
    ),
    "layer in another folder": (
        modules(Dense="head") | {"head/config.json": b"{}", "head/model.safetensors": WEIGHTS},
        "modules.json needs 'head/config.json'.*add 'head/' to include",
        "head/",
    ),
    "shards in a folder": (
        without("model.safetensors") | INDEX | {"tensors/0.safetensors": WEIGHTS},
        "'tensors/0.safetensors'.*add 'tensors/' to include",
        "tensors/",
    ),
    "pickled weights": (
        without("model.safetensors") | {"pytorch_model.bin": PICKLE},
        "pytorch_model.bin",
        None,
    ),
    "pickled encoder": (
        MODEL | {"audio_tokenizer/pytorch_model.bin": PICKLE},
        "audio_tokenizer/pytorch",
        None,
    ),
    "code": (
        MODEL | {"config.json": as_json({"auto_map": {"AutoModel": "src/net.Net"}}), "src/net.py": b""},
        "config.json needs 'src/net.py'",
        "src/",
    ),
    "vocabulary": (
        without("tokenizer.json") | {"tokenizer.jsonl": b"[]"},
        "add 'tokenizer.jsonl'",
        "*.jsonl",
    ),
    "named vocabulary": (
        without("tokenizer.json")
        | {"tokenizer_config.json": as_json({"vocab_file": "/home/a/words.txt"}), "words.txt": b"a"},
        "the tokenizer needs 'words.txt'",
        "words.txt",
    ),
    "processor's file": (
        MODEL | {"preprocessor_config.json": as_json({"cmvn_file": "am.mvn"}), "am.mvn": b"0"},
        "preprocessor_config.json needs 'am.mvn'",
        "am.mvn",
    ),
}


@pytest.mark.parametrize(("files", "message", "pattern"), LEFT_OUT.values(), ids=LEFT_OUT)
def test_a_needed_file_that_is_left_out_stalls_with_its_name_and_the_remedy(resolve, files, message, pattern):
    with fails("FileLeftOut", message) as caught:
        resolve(files)
    assert caught.value.stalled
    if pattern:
        assert paths(resolve({}, include=[pattern])) == files.keys()


def test_a_module_must_be_whole(resolve):
    with fails("IncompleteContent", "lacks '1_Pooling/config.json'"):
        resolve(modules(Pooling="1_Pooling"))
    files = modules(Dense="2_Dense", Normalize="3_Normalize") | DENSE | {"2_Dense/model.safetensors": WEIGHTS}
    assert paths(resolve(files | {"2_Dense/pytorch_model.bin": PICKLE})) == files.keys()
    with fails("FileLeftOut", "is excluded"):
        resolve({}, exclude=["2_Dense/*"])


def test_what_a_model_can_do_without_does_not_stall_it(resolve):
    classes = {"AutoConfig": "other/repo--config.Config", "AutoModel": "modeling.Net"}
    files = {"config.json": as_json({"auto_map": classes}), "modeling.py": b"", "training_args.bin": PICKLE}
    files |= {"tokenizer.jsonl": b"[]", "original/tokenizer.model": b"x"}
    assert "tokenizer.json" in paths(resolve(MODEL | files, exclude=["*.py"]))
    assert "tokenizer.json" not in paths(resolve({}, exclude=["tokenizer.json"], needs_tokenizer=False))


def test_a_pin_from_before_these_checks_gets_them_once(resolve, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("kvscope.sources.omissions.check", lambda *_, **__: None)
        pinned = resolve(LEFT_OUT["pickled layer"][0])
    with fails("FileLeftOut"):
        resolve({}, previous=pinned, recheck=True)
