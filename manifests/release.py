"""Builds the files of a release, and publishes none. `make release IMAGE=registry.example.com/kvscope`.

The chart and the install file name the image by its digest, so they install exactly what was built.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import yaml
from uv import find_uv_bin

from kvscope.plan.rollout.platforms import qualified
from kvscope.sandbox.installs import conda_programs
from kvscope_runtime.fetch.errors import SourceError
from kvscope_runtime.fetch.locations import parse_reference
from manifests.generate import CHART, ROOT, helm, install_file

PROJECT = ROOT.parent
PINS = ROOT / "constraints.txt"
VERSION: str = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
IMAGE_FILE = f"kvscope-{VERSION}-image.tar"


class ReleaseError(Exception):
    pass


def check(repository: str, *, tag: str | None, out: Path) -> None:
    """All that can be refused before minutes are spent on the image."""
    try:
        name = parse_reference(repository).name
    except SourceError:
        name = ""
    if name != repository or qualified(name) != name:
        raise ReleaseError(
            "IMAGE must be the repository that you will push to, with its registry and without a tag, "
            "such as registry.example.com/kvscope"
        )
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text(encoding="utf-8"))
    if not chart["version"] == chart["appVersion"] == VERSION:
        raise ReleaseError(f"set version and appVersion in Chart.yaml to {VERSION}, as in pyproject.toml")
    if tag and tag != f"v{VERSION}":
        raise ReleaseError(
            f"the tag {tag} is not v{VERSION}; set the version in pyproject.toml, and tag again"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ReleaseError(f"{out} is in the way; remove it, or name another folder in OUT")


def build_image(archive: Path) -> None:
    if not shutil.which("buildah"):
        raise ReleaseError("buildah builds the image, and is not installed; install it with apt or dnf")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "id"
        label = f"--label=org.opencontainers.image.version={VERSION}"
        _run("buildah", "build", label, f"--iidfile={built}", f"--file={ROOT / 'Dockerfile'}", PROJECT)
        image = built.read_text(encoding="utf-8").strip().removeprefix("sha256:")
        try:
            _run("buildah", "push", "--quiet", image, f"oci-archive:{archive}:{VERSION}")
        finally:
            _run("buildah", "rmi", image)


def assemble(folder: Path, repository: str) -> None:
    """Adds the other files to a folder that holds the image."""
    with tarfile.open(folder / IMAGE_FILE) as archive:
        index = archive.extractfile("index.json")
        assert index
        digest = json.load(index)["manifests"][0]["digest"]
    wheel = ("--quiet", "--wheel", "--no-create-gitignore", "--build-constraints", PINS)
    _run(find_uv_bin(), "build", *wheel, "--out-dir", folder, PROJECT)
    shutil.copyfile(PINS, folder / PINS.name)
    chart = _package_chart(folder, repository, digest)
    (folder / "install.yaml").write_text(install_file(chart), encoding="utf-8")
    _list_packages(folder, repository)
    sums = [f"{_sha256(file)}  {file.name}\n" for file in sorted(folder.iterdir())]
    (folder / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")


def _package_chart(folder: Path, repository: str, digest: str) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        chart = shutil.copytree(CHART, Path(scratch) / "kvscope")
        # As text, so that `helm show values` keeps the comments.
        before, image, after = (chart / "values.yaml").read_text(encoding="utf-8").split("\n\n", 2)
        values = yaml.safe_load(image)
        values["image"] |= {"repository": repository, "digest": digest}
        image = "# To run another image, set or clear `digest` too.\n" + yaml.safe_dump(
            values, sort_keys=False
        )
        (chart / "values.yaml").write_text(f"{before}\n\n{image}\n{after}", encoding="utf-8")
        _run(helm(), "package", chart, "--destination", folder)
    return folder / f"kvscope-{VERSION}.tgz"


def _list_packages(folder: Path, repository: str) -> None:
    """From the image itself, so that the base image's packages are listed too."""
    _run(
        conda_programs("syft=1") / "syft",
        *("scan", "--quiet", f"oci-archive:{folder / IMAGE_FILE}"),
        *(f"--source-name={repository}", f"--source-version={VERSION}"),
        f"--output=cyclonedx-json={folder / f'kvscope-{VERSION}.cdx.json'}",
        SYFT_CHECK_FOR_APP_UPDATE="false",
        SYFT_FILE_METADATA_SELECTION="none",
    )


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _run(*command: str | Path, **variables: str) -> None:
    if subprocess.run(command, env=os.environ | variables).returncode:
        raise ReleaseError(f"{Path(command[0]).name} {command[1]} failed; its output is above")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="the repository from which clusters will pull")
    parser.add_argument("--tag", help="a git tag that the version must match")
    parser.add_argument("--out", type=Path, default=Path("dist"))
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    try:
        check(arguments.image, tag=arguments.tag, out=out)
        out.parent.mkdir(parents=True, exist_ok=True)
        # By a rename, so that a failed build leaves nothing that looks like a release.
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".release-") as scratch:
            (folder := Path(scratch) / "files").mkdir()
            build_image(folder / IMAGE_FILE)
            assemble(folder, arguments.image)
            folder.replace(out)
    except ReleaseError as error:
        sys.exit(f"error: {error}")
    print(*sorted(out.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
