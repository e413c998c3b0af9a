"""A real file system that fills up."""

import subprocess

import pytest


def small_disk(folder, *, size="4m"):
    """A command's prefix that mounts one at `folder`, in a namespace that ends with the process; or none."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    return [] if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode else prefix


def with_small_disk(folder):
    return small_disk(folder) or pytest.skip("this machine does not let a user mount a file system")
