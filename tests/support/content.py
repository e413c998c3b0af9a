"""Models and adapters in a store, as the fetcher would leave them."""

import hashlib

from kvscope_runtime.contract.bundle import Version
from kvscope_runtime.contract.files import File, content_digest
from kvscope_runtime.contract.identity import content_inputs
from kvscope_runtime.contract.pod import artifact_dir
from tests.support.models import write_files


def listing(files):
    return [
        File(path=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())
        for name, content in files.items()
    ]


def store_content(store, files):
    """Returns the content's digest."""
    digest = content_digest(listing(files))
    final = artifact_dir(store, digest)
    if not final.exists():
        final.parent.mkdir(parents=True, exist_ok=True)
        write_files(store / "partial", files).rename(final)
    return digest


def version_of(model, *, chat_template=None, settings=None):
    files = listing(model)
    inputs = content_inputs(model=files, chat_template=chat_template) | (settings or {})
    return Version(
        number=1, identity=inputs, model_revision="main@0", model=files, chat_template=chat_template
    )
