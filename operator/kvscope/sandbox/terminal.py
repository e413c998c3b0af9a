"""What a person sees while the sandbox works, and when it fails."""

import contextlib
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kvscope.sandbox.control_plane import kubernetes_programs
from kvscope.sandbox.engine import engine_python
from kvscope.sandbox.errors import SandboxError
from kvscope.sandbox.sandbox import Sandbox

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Terminal:
    """Inside its `with` block, a signal unwinds the stack once and a `SandboxError` ends in one message."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

    def __enter__(self) -> "Terminal":
        self._handlers = {ending: signal.signal(ending, self._interrupt) for ending in _ENDINGS}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for ending, handler in self._handlers.items():
            signal.signal(ending, handler)
        if isinstance(error, SandboxError):
            sys.exit(f"Error: {error}")

    def say(self, text: str = "", *, style: str | None = None) -> None:
        self._console.print(text, style=style)

    @contextlib.contextmanager
    def step(self, what: str) -> Iterator[Callable[[str], None]]:
        """Shows a spinner and a clock, or a line in a pipe. Gives a function that adds a detail."""
        began = time.monotonic()
        interactive = self._console.is_terminal
        if not interactive:
            self.say(f"  {what} ...")
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        progress = Progress(*columns, console=self._console, transient=True, refresh_per_second=5)
        task = progress.add_task(what)
        with progress if interactive else contextlib.nullcontext():
            yield lambda detail: progress.update(task, description=f"{what}: {detail}")
        if interactive:
            self.say(f"  {what} ({time.monotonic() - began:.0f} s)", style="dim")

    def start(self, sandbox: Sandbox, *, outlive: bool) -> None:
        if sys.platform != "linux":
            raise SandboxError("the sandbox runs on Linux only")
        sandbox.check_folder()
        with self.step("Installing Kubernetes and etcd (first run only)"):
            kubernetes_programs()
        with self.step("Installing vLLM for CPU (first run only, 6 GB)"):
            engine_python()
        with self.step("Starting the API server, the node and the operator"):
            sandbox.up(outlive=outlive)

    def show_usage(self, sandbox: Sandbox, *commands: str) -> None:
        where = shlex.quote(str(sandbox.folder))
        self.say("\nThe sandbox is up. To try it, and to end it:\n", style="bold")
        export = f'export KUBECONFIG={where}/kubeconfig PATH={where}/bin:"$PATH"'
        for command in (export, *commands, f"kvscope sandbox down --dir {where}"):
            self.say(f"  {command}")

    def ignore_interrupts(self) -> None:
        """So that an impatient Ctrl-C does not cut the clean-up short."""
        for ending in _ENDINGS:
            signal.signal(ending, signal.SIG_IGN)

    def _interrupt(self, *_: object) -> None:
        self.ignore_interrupts()
        raise KeyboardInterrupt
