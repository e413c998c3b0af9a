"""Puts the uv that manifests/constraints.txt pins at the given path.

It takes the program out of uv's wheel with the standard library, since a system's Python may have neither pip
nor venv.
"""

import hashlib
import io
import os
import platform
import re
import sys
import urllib.request
import zipfile
from pathlib import Path
from urllib.parse import urljoin

target = Path(sys.argv[1])
version = re.search(r"^uv==(\S+)", Path("manifests/constraints.txt").read_text(), re.MULTILINE)[1]
index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/uv/"
print(f"Fetching uv {version} into {target.parent}/", flush=True)

wheel_name = rf"uv-{re.escape(version)}-py3-none-manylinux[\d_]+{platform.machine()}[\w.]*\.whl"
with urllib.request.urlopen(index, timeout=120) as page:
    link = re.search(rf'href="([^"]*{wheel_name})#sha256=(\w+)"', page.read().decode())
if link is None:
    sys.exit(f"{index} has no uv {version} for this machine; install uv yourself and run make again")
with urllib.request.urlopen(urljoin(index, link[1]), timeout=120) as download:
    wheel = download.read()
if hashlib.sha256(wheel).hexdigest() != link[2]:
    sys.exit("the download of uv is damaged; run make again")

target.parent.mkdir(parents=True, exist_ok=True)
partial = target.with_suffix(".partial")
partial.write_bytes(zipfile.ZipFile(io.BytesIO(wheel)).read(f"uv-{version}.data/scripts/uv"))
partial.chmod(0o755)
partial.replace(target)
