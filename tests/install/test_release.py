"""The files of a release, around a small image, since CI cannot build the real one."""

import json
import subprocess
import sys

import pytest
import yaml

from kvscope.sandbox.installs import conda_programs
from manifests import release as releases
from manifests.generate import render
from manifests.release import IMAGE_FILE, PROJECT, VERSION, ReleaseError
from tests.support.model_packs import MANIFEST, digest, tar
from tests.support.stores import OciRegistry

IMAGE = "registry.example.com/team/kvscope"


def small_image():
    """An OCI archive that holds one Python package."""
    blobs = {}

    def blob(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        blobs[f"blobs/{digest(data).replace(':', '/')}"] = data
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    metadata = b"Metadata-Version: 2.1\nName: sample\nVersion: 1.2\n"
    files = tar({"opt/site-packages/sample-1.2.dist-info/METADATA": metadata}, folders=True)
    config = {
        "architecture": "amd64",
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [digest(files)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": blob("application/vnd.oci.image.config.v1+json", config),
        "layers": [blob("application/vnd.oci.image.layer.v1.tar", files)],
    }
    top = blob(MANIFEST, manifest) | {"annotations": {"org.opencontainers.image.ref.name": VERSION}}
    index = json.dumps({"schemaVersion": 2, "manifests": [top]}).encode()
    return tar(blobs | {"index.json": index, "oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}, folders=True)


def test_the_files_install_the_image_that_is_pushed_from_them(tmp_path, tmp_path_factory):
    (tmp_path / IMAGE_FILE).write_bytes(small_image())
    releases.assemble(tmp_path, IMAGE)

    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=tmp_path, text=True)
    names = {line.removesuffix(": OK") for line in checked.splitlines()} | {"SHA256SUMS"}
    assert names == {file.name for file in tmp_path.iterdir()}
    page = (PROJECT / "docs" / "guides" / "releases.md").read_text()
    assert len(names) == 7
    assert all(f"`{name.replace(VERSION, '0.1.0')}`" in page for name in names)

    with OciRegistry(tmp_path_factory.mktemp("registry")) as registry:
        source, target = f"{tmp_path / IMAGE_FILE}:{VERSION}", f"{registry.host}/kvscope:{VERSION}"
        registry.run("oras", "cp", "--from-oci-layout", source, "--to-plain-http", target)
        pushed = f"{IMAGE}:{VERSION}@{registry.run('crane', 'digest', target)}"
    _, *installed = yaml.load_all((tmp_path / "install.yaml").read_text(), yaml.CSafeLoader)
    assert installed == render({}, chart=tmp_path / f"kvscope-{VERSION}.tgz")
    (operator,) = (found for found in installed if found["kind"] == "Deployment")
    (container,) = operator["spec"]["template"]["spec"]["containers"]
    assert container["image"] == pushed
    assert {"name": "KVSCOPE_RUNTIME_IMAGE", "value": pushed} in container["env"]

    sbom = json.loads((tmp_path / f"kvscope-{VERSION}.cdx.json").read_text())
    assert [component.get("purl") for component in sbom["components"]] == ["pkg:pypi/sample@1.2"]


@pytest.mark.parametrize("image", ["", "kvscope", "team/kvscope", f"{IMAGE}:1", "example.com/Upper"])
def test_an_image_that_is_not_a_whole_repository_is_refused(image, tmp_path):
    with pytest.raises(ReleaseError, match="IMAGE must be"):
        releases.check(image, tag=None, out=tmp_path)


def test_a_wrong_tag_and_a_folder_with_files_are_refused(tmp_path):
    releases.check(IMAGE, tag=f"v{VERSION}", out=tmp_path)
    with pytest.raises(ReleaseError, match="the tag v9 is not"):
        releases.check(IMAGE, tag="v9", out=tmp_path)
    (tmp_path / "kept").touch()
    with pytest.raises(ReleaseError, match="is in the way"):
        releases.check(IMAGE, tag=None, out=tmp_path)


def test_a_build_that_fails_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "argv", ["release", f"--image={IMAGE}", f"--out={tmp_path / 'dist'}"])
    with pytest.raises(SystemExit, match=r"buildah .* is not installed"):
        releases.main()
    assert not list(tmp_path.iterdir())


def test_the_workflow_passes_actionlint():
    workflow = PROJECT / ".github" / "workflows" / "release.yaml"
    subprocess.run([conda_programs("actionlint=1") / "actionlint", workflow], check=True)
