"""The init container: copies the runtime package into a volume, from which the engine imports it."""

import argparse
import shutil
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def install(folder: Path) -> None:
    """Leaves out bytecode, since the engine's Python may differ. A repeated run replaces the copy."""
    target = folder / PACKAGE.name
    shutil.rmtree(target, ignore_errors=True)
    for source in PACKAGE.rglob("*"):
        relative = source.relative_to(PACKAGE)
        if source.is_file() and "__pycache__" not in relative.parts:
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target / relative)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder to put on the engine's PYTHONPATH")
    install(parser.parse_args().folder)
