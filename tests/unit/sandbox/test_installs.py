from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscope.sandbox.installs import cached


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_callers_at_the_same_time_share_one_build():
    built = []

    def build(folder):
        built.append(folder)
        folder.mkdir()

    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(lambda _: cached("tool", inputs=["1"], build=build), range(8)))

    assert list(folders) == built
    assert cached("tool", inputs=["2"], build=build) not in folders


def test_an_interrupted_build_is_started_afresh():
    def interrupted(folder):
        folder.mkdir()
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("tool", inputs=[], build=interrupted)

    assert not (cached("tool", inputs=[], build=lambda folder: folder.mkdir()) / "half").exists()
