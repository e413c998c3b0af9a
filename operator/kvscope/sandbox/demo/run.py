"""Sets the stage, plays the scenes and clears up."""

import json
import shlex
import shutil
import tempfile
import time
from pathlib import Path

from kvscope.sandbox.demo.content import MODEL, download_model
from kvscope.sandbox.demo.kept_hub import hand_over
from kvscope.sandbox.demo.scenes import SCENES
from kvscope.sandbox.demo.stage import CACHE, SERVED_MODEL, Stage
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.sandbox import Sandbox
from kvscope.sandbox.terminal import Terminal


def run_demo(*, folder: Path | None, keep: bool) -> None:
    began = time.monotonic()
    temporary = None if folder or keep else Path(tempfile.mkdtemp(prefix="kvscope-demo-"))
    sandbox = Sandbox(folder or temporary)
    with Terminal() as terminal:
        # Outside the `try`, so that a sandbox that was already running is never ended.
        sandbox.check_folder()
        try:
            stage = _play(terminal, sandbox, keep=keep)
            terminal.say(
                f"\nAll {len(SCENES)} scenes held, in {time.monotonic() - began:.0f} s.", style="bold"
            )
            if keep:
                hand_over(stage.hub, sandbox)
                terminal.show_usage(sandbox, *_things_to_try(stage))
                return
        except KeyboardInterrupt:
            _clear_up(terminal, sandbox, temporary)
            raise
        except BaseException:
            _clear_up(terminal, sandbox, None)  # The logs stay.
            raise
        _clear_up(terminal, sandbox, temporary)


def _play(terminal: Terminal, sandbox: Sandbox, *, keep: bool) -> Stage:
    terminal.say("Setting up", style="bold")
    with terminal.step(f"Downloading {MODEL} (first run only)") as report:
        model = download_model(report)
    terminal.start(sandbox, outlive=keep)
    with Hub() as hub:
        stage = Stage(terminal, sandbox, hub, model=model)
        for number, scene in enumerate(SCENES, start=1):
            terminal.say(f"\n{number}. {scene.__doc__}", style="bold")
            scene(stage)
    return stage


def _clear_up(terminal: Terminal, sandbox: Sandbox, temporary: Path | None) -> None:
    terminal.ignore_interrupts()
    sandbox.down()
    if temporary:
        shutil.rmtree(temporary, ignore_errors=True)


def _things_to_try(stage: Stage) -> list[str]:
    question = "Tell me, in a few short sentences, why a cache that many people share needs careful rules."
    body = {"model": SERVED_MODEL, "max_tokens": 40, "messages": [{"role": "user", "content": question}]}
    return [
        "kubectl get kvscope",
        f"ALICE={stage.keys['alice']} BOB={stage.keys['bob']}",
        f'curl -i {stage.url}/v1/chat/completions -H "Authorization: Bearer $ALICE" \\\n'
        f"    -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}",
        f"kubectl logs deployment/{CACHE} --tail=1",
        "kvscope status",
        "kvscope explain X_REQUEST_ID_OF_THAT_RESPONSE",
    ]
