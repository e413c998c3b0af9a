"""The disk tier's files, without an engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvscope_runtime.offload import names, sealing

OWNER = {"salt": "salt", "adapter_revision": "sha256:1", "shape": "[32] 8"}


def opened(path, length, *, key, context=b"0 cpu"):
    buffer = bytearray(length + sealing.SLACK)
    sealing.read(path, memoryview(buffer), key=key, context=context)
    return bytes(buffer[:length])


def test_format_1_keeps_its_names_and_opens_its_files(tmp_path):
    sealer = names.Sealer("key", **OWNER)
    seal = sealer.seal(b"hash", 1)
    assert (sealer.folder, names.file_of(seal.name, 0)) == (
        "7dc2d51feacc7f1e62f034b300645e7d",
        "bb6482b510d25001363f92e8bcebcca7.0",
    )
    (tmp_path / "file").write_bytes(
        bytes.fromhex(
            "6b7673636f706501389dc02c6d7b3892c53830810b8e966c29538a7a74febd7c041b919083c57999c961fdfe"
        )
    )
    assert opened(tmp_path / "file", 8, key=seal.key) == b"8 bytes."


def test_every_part_of_an_owner_changes_the_name_and_the_key():
    seals = [names.Sealer("key", **OWNER | {part: "other"}).seal(b"hash", 1) for part in OWNER]
    seals += [names.Sealer("key", **OWNER).seal(*each) for each in ((b"hash", 1), (b"hash", 2), (b"next", 1))]
    seals.append(names.Sealer("rotated", **OWNER).seal(b"hash", 1))
    assert len({seal.name for seal in seals}) == len({seal.key for seal in seals}) == 7
    assert not any(seal.key.hex()[:8] in repr(seal) for seal in seals)


@given(length=st.sampled_from([1, 100, (1 << 18) + 5]), at=st.integers(0, 1 << 19), data=st.data())
def test_any_change_to_a_file_is_refused(tmp_path_factory, length, at, data):
    path, key = tmp_path_factory.getbasetemp() / "sealed", bytes(32)
    plain = bytes(range(256)) * (length // 256) + bytes(length % 256)
    sealing.write(path, memoryview(plain), key=key, context=b"0 cpu", used=5.0)
    assert (opened(path, length, key=key), path.stat().st_mtime) == (plain, 5.0)
    for wrong in ({"key": b"x" * 32}, {"key": key, "context": b"1 cpu"}):
        with pytest.raises(sealing.InvalidFile):
            opened(path, length, **wrong)
    whole = path.read_bytes()
    at %= len(whole)
    flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
    path.write_bytes(data.draw(st.sampled_from([flipped, whole[:at], whole + b"\0", bytes(len(whole))])))
    with pytest.raises(sealing.InvalidFile):
        opened(path, length, key=key)
