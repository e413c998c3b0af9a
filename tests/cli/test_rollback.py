from tests.support.cli import as_stream
from tests.support.models import tiny_model


def test_a_rollback_goes_back_shows_everywhere_and_can_be_undone(stage, cli):
    def pin():
        return stage.kubectl.get("cachenamespace/chat")["spec"].get("rollout", {}).get("pinnedVersion")

    assert "no earlier version of chat" in cli("rollback", "chat", code=1).stderr
    assert "is not pinned" in cli("rollback", "chat", "--undo", code=1).stderr
    first = stage.status("cachenamespace/chat", "Serving")["identity"]
    for version in (2, 3):
        stage.hub.commit("org/base", tiny_model(version))
        cli("reconcile", "model/base")
        stage.status("cachenamespace/chat", "Serving", version=version)
    assert "choose one of: 1, 2, 3" in cli("rollback", "chat", "--to", "9", code=1).stderr

    stage.kubectl("label", "cachenamespace/chat", "kustomize.toolkit.fluxcd.io/name=apps")
    said = cli("rollback", "chat", "--dry-run").stdout
    assert "Flux manages it" in said and "  spec:\n    rollout:\n      pinnedVersion: 2\n" in said
    assert pin() is None

    assert "pinned to version 2; 2 pods on version 2" in cli("rollback", "chat").stdout
    again = cli.json("rollback", "chat")
    assert (again["commit"], again["confirmed"]) == ({"spec": {"rollout": {"pinnedVersion": 1}}}, True)
    assert stage.kubectl.get("cachenamespace/chat")["status"]["identity"] == first
    assert "Pinned to version 1" in cli("status").stdout
    assert "pinned to version 1" in cli("history").stdout
    assert "Pinned   still to version 1" in cli("diff", "-f", "-", stdin=as_stream(*stage.files)).stdout

    stage.kubectl.patch("cachenamespace/chat", {"spec": {"rollout": {"approval": "Manual"}}})
    assert "kvscope approve chat" in cli("rollback", "chat", "--undo").stdout
    assert "version 4" in cli("approve", "--yes").stdout
    assert pin() is None and "Pinned" not in cli("status").stdout
