"""Programs that Debian has and conda-forge lacks, unpacked into the user's cache without root."""

import os
import shutil
import subprocess

from kvscope.sandbox.installs import cached


def debian_program(package, path):
    """The start of a command that runs `path` of this package, with the libraries that the machine lacks."""

    def build(folder):
        apt = folder / "apt"
        for name in ("lists/partial", "archives/partial"):
            (apt / name).mkdir(parents=True)
        options = [f"-oDir::State::lists={apt}/lists", f"-oDir::Cache={apt}", "-oDebug::NoLocking=1"]
        # A container image's hooks would clean the machine's own apt folders, and those need root.
        (apt / "conf").write_text(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        options += ["-qq", f"-c={apt}/conf", f"-oDir::Cache::archives={apt}/archives"]
        subprocess.run(["apt-get", *options, "update"], check=True)
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends", package]
        subprocess.run(["apt-get", *options, *download], check=True)
        for archive in apt.glob("archives/*.deb"):
            subprocess.run(["dpkg", "-x", archive, folder], check=True)
        shutil.rmtree(apt)

    root = cached("debian", inputs=[package], build=build)
    libraries = os.pathsep.join(map(str, root.glob("usr/lib/*-linux-gnu")))
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(root / path)]
