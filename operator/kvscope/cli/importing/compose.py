"""Finds the servers in a Compose file, by writing each service as `docker run`."""

import json
from collections.abc import Iterator
from typing import Any

from kvscope.cli.importing import commands
from kvscope.cli.importing.server import Server
from kvscope.cli.importing.shell import Shell

_OPTIONS = {"environment": "--env", "volumes": "--volume", "ports": "--publish"}
_READ = ("image", "entrypoint", "command", *_OPTIONS)
_OF_NO_EFFECT = ("container_name", "restart", "ipc", "shm_size", "runtime", "gpus")


def in_services(services: dict[str, Any], values: dict[str, str]) -> Iterator[Server]:
    shell = Shell(dict(values))
    for service in services.values():
        options = [
            word
            for key, option in _OPTIONS.items()
            for item in _items(service.get(key) or ())
            for word in (option, shell.filled(item))
        ]
        entrypoint, command = (_words(service.get(key) or (), shell) for key in ("entrypoint", "command"))
        options += ["--entrypoint", entrypoint[0]] if entrypoint else []
        words = ["docker", "run", *options, shell.filled(service.get("image", "")), *entrypoint[1:], *command]
        for server in commands.in_words(words, Server([]), values):
            if others := [key for key in service if key not in (*_READ, *_OF_NO_EFFECT)]:
                reason = "only a service's image, command, variables and port are read"
                server.note("left out", ", ".join(others), reason)
            yield server


def _items(given: Any) -> list[str]:
    """In the short syntax."""
    if isinstance(given, dict):
        texts = {
            name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()
        }
        return [name if given[name] is None else f"{name}={text}" for name, text in texts.items()]
    return [
        f"{item.get('source', item.get('published'))}:{item['target']}"
        if isinstance(item, dict)
        else str(item)
        for item in given
    ]


def _words(given: Any, shell: Shell) -> list[str]:
    if isinstance(given, str):
        # Compose fills in variables first, and runs no shell.
        return [word for words in Shell().commands(shell.filled(given).replace("\n", " ")) for word in words]
    return [shell.filled(str(word)) for word in given]
