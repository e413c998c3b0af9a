"""Finds the servers that commands start, behind variables, wrappers, `sh -c` and `docker run`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import PurePosixPath

from kvscope.cli.importing.gaps import gap
from kvscope.cli.importing.server import Note, Server
from kvscope.cli.importing.shell import ASSIGNMENT, STDIN, Shell

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_ENGINES = ("docker", "podman", "nerdctl")
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep", "alias")
_OF_NO_EFFECT = ("env", "exec", "sudo", "nohup", "time", "uv", "set", "cd", "cat", "sleep", "wait")
_PROGRAMS = (*_SHELLS, "sleep", "tail", "python", "python3", "vllm", "ray")
_DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(detach|init|interactive|no-healthcheck|oom-kill-disable|privileged|publish-all|quiet"
    r"|read-only|replace|rm|sig-proxy|tty)(=.*)?"
)
_DOCKER_OF_NO_EFFECT = ("--name", "--ipc", "--shm-size", "--gpus", "--runtime", "--restart", "--pull")


def in_script(text: str, around: Server, shell: Shell) -> Iterator[Server]:
    """`around` holds what the script inherits."""
    before: list[Note] = []
    for words in shell.commands(text):
        doubts = [Note("check", "the script", doubt) for doubt in dict.fromkeys(shell.doubts)]
        env = {
            name: given
            if isinstance(given := around.env.get(name), dict) and value == gap(f"${name}")
            else value
            for name, value in shell.environment.items()
        }
        notes = [*around.notes, *before, *doubts]
        here = replace(around, env=env, files=around.files | shell.files, notes=notes)
        found = list(in_words(words, here, shell.values))
        yield from found
        if not found and (program := _program(words)) not in (*_OF_NO_EFFECT, *_ONLY_MENTION):
            note = Note(
                "left out", program, "the pod runs no command but vLLM; what it needs goes in engine.image"
            )
            before += [] if note in before else [note]


def in_words(words: Sequence[str], around: Server, values: dict[str, str]) -> Iterator[Server]:
    """`values` are what `$NAME` and docker's `-e NAME` stand for."""
    server = replace(around, env=dict(around.env), notes=list(around.notes))
    for at, word in enumerate(words):
        name, rest = PurePosixPath(word).name, list(words[at + 1 :])
        if found := ASSIGNMENT.fullmatch(word):
            server.env[found[1]] = found[3]
        elif name in _ONLY_MENTION:
            return
        elif (args := _after_entry_point(word, rest)) is not None:
            if (wrapper := _program(words)) not in (*_OF_NO_EFFECT, name) and "python" not in wrapper:
                server.note("left out", wrapper, "the pod starts vLLM itself")
            yield replace(server, args=args)
            return
        elif name in _ENGINES and "run" in rest[:2]:
            known = values | {name: value for name, value in server.env.items() if isinstance(value, str)}
            yield from _in_docker(rest[rest.index("run") + 1 :], known, server.files.get(STDIN))
            return
        elif name in _SHELLS and (script := _script(rest, server)):
            yield from _in_shell(script, server, values if server.image is None else {})
            return


def in_container(server: Server, *, entrypoint: Sequence[str], args: Sequence[str]) -> Iterator[Server]:
    found = list(in_words([*entrypoint, *args], server, {}))
    yield from found
    if found or entrypoint or not args or PurePosixPath(args[0]).name in _PROGRAMS:
        return
    # The makers' images start vLLM themselves.
    if "vllm" in (server.image or "").lower() or any(re.match("--model(=|$)", arg) for arg in args):
        yield replace(server, args=list(args[args[0] == "serve" :]))


def _program(words: Sequence[str]) -> str:
    return PurePosixPath(next((word for word in words if not ASSIGNMENT.match(word)), "env")).name


def _after_entry_point(word: str, rest: list[str]) -> list[str] | None:
    module = word.removesuffix(".py").replace("/", ".")
    if re.search(r"(^|\.)vllm(-omni|\.entrypoints\.cli\.main)?$", module) and rest[:1] == ["serve"]:
        return rest[1:] + ["--omni"] * (module.endswith("-omni") and "--omni" not in rest)
    return rest if re.search(r"(^|\.)vllm\.entrypoints\.([\w.]+\.)?api_server", module) else None


def _script(rest: list[str], server: Server) -> list[str]:
    """The text that a shell is given, and then `$0`, `$1` and so on."""
    for at, word in enumerate(rest):
        if re.fullmatch("-[a-z]*c[a-z]*", word):
            return [word for word in rest[at + 1 :] if word != "--"]
        if word in server.files:
            return [server.files[word], *rest[at:]]
    given = list(dropwhile(lambda word: word.startswith("-"), rest))
    if STDIN in server.files and ("-s" in rest or not given):
        return [server.files[STDIN], "sh", *given]
    return []


def _in_shell(script: list[str], server: Server, values: dict[str, str]) -> Iterator[Server]:
    inherited = {
        name: value if isinstance(value, str) else gap(f"${name}") for name, value in server.env.items()
    }
    given = {str(number): word for number, word in enumerate(script[1:])} | {"@": "\1".join(script[2:])}
    server.files = {path: text for path, text in server.files.items() if path != STDIN}
    yield from in_script(script[0], server, Shell(values | inherited | given, set(inherited)))


def _in_docker(words: list[str], values: dict[str, str], stdin: str | None) -> Iterator[Server]:
    server, entrypoint, others = Server([], files={STDIN: stdin} if stdin else {}), [], []
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if _DOCKER_SWITCH.fullmatch(option):
            others += [option] if option == "--privileged" else []
            continue
        option, equals, value = option.partition("=") if option[1:2] == "-" else (option[:2], "", option[2:])
        if words and not (equals or value):
            value = words.pop(0)
        if option in ("-e", "--env"):
            name, equals, text = value.partition("=")
            server.env[name] = text if equals else values.get(name, gap(f"${name}"))
        elif option in ("-v", "--volume") and ":" in value:
            source, place = value.split(":")[:2]
            server.mounts[place] = {"local": source}
            others.append(f"{option} {place}")
        elif option == "--entrypoint":
            entrypoint = value.split()
        elif option in ("-p", "--publish"):
            if found := re.search(r"\b([0-9]{1,5}):([0-9]{1,5})(/tcp)?$", value):
                server.ports[int(found[2])] = int(found[1])
        elif option not in _DOCKER_OF_NO_EFFECT:
            others.append(option)
    if others:
        reason = "the pod is unprivileged, mounts nothing of the host, and fetches its own files"
        server.note("left out", f"docker's {', '.join(dict.fromkeys(others))}", reason)
    if words:
        server.image = words[0]
        yield from in_container(server, entrypoint=entrypoint, args=words[1:])
