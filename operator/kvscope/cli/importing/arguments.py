"""Reads a server's flags as vLLM's parser would: short, abbreviated, dotted, repeated or in a config file."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvscope.api.engine import tokens_in
from kvscope.cli.errors import NO, CliError
from kvscope.cli.importing import inputs
from kvscope.cli.importing.gaps import gap_in, unknown
from kvscope.cli.importing.server import Server
from kvscope.cli.importing.shell import MAX_WORDS
from kvscope_runtime.contract import engine_options as options

_FLAG = re.compile(r"(--?)([A-Za-z][\w-]*)((?:\.[^=\s]+)?)(?:(=|\s+)(.*))?", re.DOTALL)


@dataclass
class Flag:
    name: str
    key: str = ""
    """`.mode` in `--compilation-config.mode=3`."""
    values: list[str] = field(default_factory=list)
    typed: str = field(default="", compare=False)

    @property
    def title(self) -> str:
        whole = f"--{self.name}{self.key}"
        return whole if self.typed in ("", whole) else f"{self.typed} ({whole})"

    def words(self) -> list[str]:
        head = f"--{self.name}{self.key}"
        return [f"{head}={self.values[0]}"] if len(self.values) == 1 else [head, *self.values]


class Arguments:
    """Each part of the import takes the flags that it knows, so none can be overlooked."""

    def __init__(self, server: Server) -> None:
        self._server = server
        flags, loose = _split(server.args)
        for config in [flag for flag in flags if flag.name == "config"]:
            flags.remove(config)
            flags = [*_split(list(_configured(server, config)))[0], *flags]
        loose.sort(key=lambda word: "/" not in word)
        flags += [Flag("model", values=loose[:1])] if loose else []
        if loose[1:]:
            server.note("left out", f"{len(loose) - 1} stray word(s)", "no flag takes them; check the quotes")
        self.rest: list[Flag] = []
        for flag in flags:
            self._add(flag)

    def _add(self, flag: Flag) -> None:
        if not flag.key.endswith("+"):
            for earlier in [f for f in self.rest if (f.name, f.key) == (flag.name, flag.key)]:
                self.rest.remove(earlier)
                if earlier != flag:
                    self._server.note("left out", f"an earlier {earlier.title}", "vLLM takes the last")
        self.rest.append(flag)

    def drop_unknown_values(self) -> None:
        for flag in list(self.rest):
            if missing := gap_in(" ".join(flag.values)):
                self.rest.remove(flag)
                self._server.note("left out", flag.title, unknown(missing))

    def values(self, name: str) -> list[str] | None:
        taken = self._take(name)
        return taken[-1].values if taken else None

    def value(self, name: str) -> str | None:
        if (values := self.values(name)) == []:
            raise CliError(f"--{name} has no value; give it one", code=NO)
        return values[0] if values else None

    def mapping(self, name: str) -> dict[str, Any]:
        """Of a flag that takes a JSON object."""
        taken = self._take(name)
        dotted = [flag for flag in taken if flag.key]
        if dotted and len(dotted) < len(taken):
            self._server.note("left out", f"--{name} as JSON", "beside dotted keys, vLLM ignores it too")
        whole = parsed("".join(taken[-1].values)) if taken and not dotted else {}
        if not isinstance(whole, dict):
            raise CliError(f"--{name} is not a JSON object; check its quotes", code=NO)
        for flag in dotted:
            *path, last = flag.key[1:].removesuffix("+").split(".")
            inner, text = whole, "".join(flag.values)
            for step in path:
                inner[step] = inner[step] if isinstance(inner.get(step), dict) else {}
                inner = inner[step]
            inner[last] = text.split(",") if flag.key.endswith("+") else parsed(text)
        return {key.replace("-", "_"): value for key, value in whole.items() if value is not None}

    def _take(self, name: str) -> list[Flag]:
        taken = [flag for flag in self.rest if flag.name == name]
        self.rest = [flag for flag in self.rest if flag.name != name]
        return taken


def parsed(text: str) -> Any:
    """As vLLM reads a dotted key's value: JSON, a number such as 80g, or else text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return tokens_in(text) if re.fullmatch(r"[0-9]{1,18}([KMGT]|(\.[0-9]+)?[kmgt])", text) else text


def _split(args: list[str]) -> tuple[list[Flag], list[str]]:
    """The flags, and the words that belong to none."""
    if len(args) > MAX_WORDS:
        raise CliError(f"a command or config file may have {MAX_WORDS:,} words; give only vLLM's flags")
    flags: list[Flag] = []
    loose: list[str] = []
    wanted = 0.0
    for word in args:
        word = re.sub(r"^[–—](?=[a-z]+-)", "--", re.sub(r"^-O=?([0-9])$", r"-O=\1", word))  # noqa: RUF001
        if found := _FLAG.fullmatch(word.strip()):
            typed = "".join(found.group(1, 2, 3))
            name, dot, key = (_full_name(found[1], found[2], found[3]) + found[3]).partition(".")
            flags.append(Flag(name, dot + key, [found[5]] * bool(found[4]), typed))
            wanted = 0 if found[4] else 1 if dot else options.most_values(name)
        elif wanted or (flags and not flags[-1].values and word.lower() in ("true", "false")):
            flags[-1].values.append(word)
            wanted = max(wanted - 1, 0)
        elif word.strip():
            loose.append(word)
    return [_as_switch(flag) for flag in flags], loose


def _full_name(dashes: str, name: str, key: str) -> str:
    name = name.replace("_", "-")
    if dashes == "-" and name in options.SHORT:
        # Earlier releases had -O.key for -cc.key.
        return "compilation-config" if name == "O" and key else options.SHORT[name]
    if options.is_known_flag(name) or name in options.NOT_IMPORTED or name in options.RENAMED:
        return options.RENAMED.get(name, name)
    longer = [known for known in options.FLAGS if known.startswith(name)]
    return longer[0] if len(longer) == 1 else name


def _as_switch(flag: Flag) -> Flag:
    """One spelling for on and one for off, since charts write `--enforce-eager=false`."""
    said = [value.lower() for value in flag.values]
    if flag.key or options.most_values(flag.name) or said not in ([], ["true"], ["false"]):
        return flag
    name, on = flag.name.removeprefix("no-"), flag.name.startswith("no-") == (said == ["false"])
    if name.startswith("disable-") and (opposite := name.replace("disable", "enable", 1)) in options.FLAGS:
        name, on = opposite, not on
    return Flag(name if on else f"no-{name}", typed=flag.typed)


def _configured(server: Server, flag: Flag) -> Iterator[str]:
    path = "".join(flag.values)
    if missing := gap_in(path):
        raise CliError(f"--config: {unknown(missing)}", code=NO)
    if (text := inputs.read_file(server, path)) is None:
        raise CliError(f"cannot find {path}, which --config names; give it or its ConfigMap with -f", code=NO)
    for name, value in inputs.mapping_in(path, text).items():
        if value is True or (value is False and options.is_known_flag(name.replace("_", "-"))):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, list) and value:
            yield f"--{name}"
            yield from (json.dumps(item) if isinstance(item, dict) else str(item) for item in value)
        elif value not in (None, []) and value is not False:
            yield f"--{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}"
