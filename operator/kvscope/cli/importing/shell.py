"""Splits shell text into commands and words, filling in its variables. Nothing is ever run.

`shlex` cannot serve: it forgets the quotes that decide whether `$NAME` is a variable.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvscope.cli.errors import CliError
from kvscope.cli.importing.branches import Branches
from kvscope.cli.importing.gaps import GAP, gap

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
MAX_TEXT = 1 << 20
MAX_WORDS = 4096
STDIN = "/dev/stdin"

_BREAK = "\1"
"""Within a word, where an unquoted variable splits it."""
_KEYWORDS = ("if", "then", "elif", "else", "fi", "do", "done", "while", "until", "!", "{", "}", "$")
_GUESSED = "the condition of an `if` is not known here; the variables of its first branch were taken"
_DECLARES = ("export", "declare", "local", "readonly")
# As pasted, a backslash may have spaces or a comment after it.
_SPACE = re.compile(r"(?:[^\S\n]|\\(?:[^\S\n]+#.*|[^\S\n]*)(?:\n|\Z)|`#[^`]*`|#.*)*")
_SEPARATOR = re.compile(r"\n|[;&|()]")
_REDIRECT = re.compile(r"(?:\d*|&)(?:>>|>&|>\||<<<|<<-?|<&|>|<)")
_PLACEHOLDER = re.compile(r"<[A-Za-z][^<>\n|;&]*(?<! )(?<! \d)>")
_PLAIN = re.compile(r"[^\s;&|()<>'\"\\$`]+")
_QUOTED = re.compile(r"[^\"\\$`]+")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*|[0-9@*#?!$])|\{(\w+|@)(?:\[[@*]\])?(?:(:?[-=+?])(.*))?\})", re.S)


@dataclass
class Shell:
    values: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)
    """Written by `cat > FILE <<EOF`; and as `STDIN`, the here-document of the command at hand."""
    doubts: list[str] = field(default_factory=list)

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if name in self.exported}

    def commands(self, text: str) -> Iterator[list[str]]:
        """In order; `values` is as it stands at each."""
        if len(text) > MAX_TEXT:
            raise CliError(f"a script may have {MAX_TEXT >> 20} MiB; give only the part that starts vLLM")
        text = re.sub(r"(?m)^[ \t]*```.*$|```[ \t]*$", "", re.sub("\r\n?", "\n", text))
        branches = Branches()
        for words in _Reader(text, self).commands():
            if words[0] in ("case", "for", "while"):
                self.doubts.append(f"it has `{words[0]}`; every branch was read, once and in order")
            while words and words[0] in _KEYWORDS:
                self.values, self.exported = branches.follow(words.pop(0), (self.values, self.exported))
            if branches.has_guessed and _GUESSED not in self.doubts:
                self.doubts.append(_GUESSED)
            if branches.passes_over(words):
                continue
            if words and (words[0] in _DECLARES or all(map(ASSIGNMENT.fullmatch, words))):
                self._assign(words)
            elif words[:1] == ["unset"]:
                self.values = {name: value for name, value in self.values.items() if name not in words}
            elif words:
                yield [word.replace(_BREAK, " ") for word in words]

    def filled(self, text: str) -> str:
        """With its variables filled in and nothing else changed, as by Compose."""

        def value(found: re.Match[str]) -> str:
            return "$" if found[0] == "$$" else _Reader(found[0], self).expansion()

        return re.sub(r"\$\$|\$\{[^{}]*\}|\$\w+", value, text)

    def _assign(self, words: list[str]) -> None:
        for word in words:
            if found := ASSIGNMENT.fullmatch(word):
                word = found[1]
                self.values[word] = (self.values.get(word, "") if found[2] else "") + found[3]
            if words[0] == "export" or "-x" in words:
                self.exported.add(word)


class _Reader:
    def __init__(self, text: str, shell: Shell) -> None:
        self._text, self._shell, self._at, self._size = text, shell, 0, 0
        self._words = 0

    def commands(self) -> Iterator[list[str]]:
        words: list[str] = []
        target = end = None
        assigns, is_literal = True, False
        while self._take(_SPACE) is not None and self._at < len(self._text):
            if not _PLACEHOLDER.match(self._text, self._at) and (redirect := self._take(_REDIRECT)):
                self._take(_SPACE)
                is_quoted = self._text.startswith(("'", '"', "\\"), self._at)
                name = "".join(self._word())
                if redirect in ("<<", "<<-"):
                    end, is_literal = name, is_quoted
                elif redirect == ">":
                    target = name
            elif separator := self._take(_SEPARATOR):
                if separator == "\n" and end is not None:
                    self._shell.files[STDIN] = body = self._here_document(end, is_literal=is_literal)
                    if path := target or ("tee" in words and words[-1]):
                        self._shell.files[path] = body
                    end = None
                elif separator == "\n" and words and self._goes_on():
                    continue
                if words:
                    yield words
                self._shell.files.pop(STDIN, None)
                words, target = [], target if end else None
            else:
                assigns = not words or (
                    assigns and bool(words[-1] in _DECLARES or ASSIGNMENT.match(words[-1]))
                )
                words += self._word(assigns=assigns)
        if words:
            yield words

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        if (found := pattern.match(self._text, self._at)) is None:
            return None
        self._at = found.end()
        return found[0]

    def _goes_on(self) -> bool:
        """No command starts with a flag, so a backslash was lost, or a comment stands between two lines."""
        if self._take(re.compile(r"(?:\s|#.*\n)*+(?=--?[A-Za-z])")) is None:
            return False
        self._shell.doubts.append("a line that starts with a flag lacks the \\ before it; it was joined")
        return True

    def _here_document(self, end: str, *, is_literal: bool) -> str:
        text = self._take(re.compile(rf"(?ms).*?^[ \t]*{re.escape(end)}[ \t]*$")) or ""
        body = text.rpartition("\n")[0]
        return body if is_literal else re.sub(r"\\[\\$`]|\$\{\w+\}|\$\w+", self._known, body)

    def _known(self, found: re.Match[str]) -> str:
        return found[0][1] if found[0][0] == "\\" else self._shell.values.get(found[0].strip("${}"), found[0])

    def _word(self, *, assigns: bool = False) -> list[str]:
        """No word, one, or those that a variable splits into. An assignment is never split."""
        self._words += 1
        if self._words > MAX_WORDS:
            raise CliError(f"a script may have {MAX_WORDS:,} words; give only the part that starts vLLM")
        word, quoted = "", False
        assigns = assigns and bool(re.compile(r"[A-Za-z_]\w*\+?=").match(self._text, self._at))
        while self._at < len(self._text):
            char = self._text[self._at]
            if plain := self._take(_PLAIN):
                word += plain
            elif placeholder := self._take(_PLACEHOLDER):
                word += gap(placeholder)
            elif char == "(" and assigns and word.endswith("="):
                word += self._array()
            elif char == "'":
                word, quoted = word + self._until("'"), True
            elif char == '"':
                word, quoted = word + self._double_quoted(), True
            elif char == "\\" and not self._take(re.compile(r"\\\n")):
                if self._take(re.compile(r"\\(?:[^\S\n]+#.*|[^\S\n]*)(?:\n|\Z)")):
                    break
                word += self._text[self._at + 1]
                self._at += 2
            elif char in "$`":
                value = self.expansion()
                word += value if assigns or GAP in value else re.sub(r"\s+", _BREAK, value)
            elif char != "\\":
                break
        return [word] if assigns else [part for part in word.split(_BREAK) if part] or [""] * quoted

    def _array(self) -> str:
        self._at += 1
        items = ""
        while self._take(re.compile(r"(?:\s|\\\n|#.*)*")) is not None and not self._take(re.compile(r"\)")):
            start = self._at
            items += "".join(_BREAK + item for item in self._word())
            if self._at == start:
                raise self._unclosed("(")
        return items

    def _until(self, quote: str) -> str:
        end = self._text.find(quote, self._at + 1)
        if end < 0:
            raise self._unclosed(quote)
        start, self._at = self._at + 1, end + 1
        return self._text[start:end]

    def _double_quoted(self) -> str:
        start, word = self._at, ""
        self._at += 1
        while not self._take(re.compile('"')):
            if self._at >= len(self._text):
                self._at = start
                raise self._unclosed('"')
            if escaped := self._take(re.compile(r'\\[\\"$`\n]')):
                word += escaped[1].strip("\n")
            else:
                word += self._take(_QUOTED) or self._take(re.compile(r"\\|\$(?=')")) or self.expansion()
        return word

    def expansion(self) -> str:
        if self._text[self._at] == "`":
            return "" if self._until("`").startswith("#") else gap("a command's output")
        if text := self._take(re.compile(r"\$'(?:[^'\\]|\\.)*'")):
            escapes = {"n": "\n", "t": "\t"}
            return re.sub(r"\\(.)", lambda found: escapes.get(found[1], found[1]), text[2:-1])
        if self._text.startswith("$(", self._at):
            self._bracketed("(", ")")
            return gap("a command's output")
        braced = self._text.startswith("${", self._at)
        text = self._bracketed("{", "}") if braced else self._take(re.compile(r"\$(?:\w+|[@*#?!$])?")) or ""
        if (found := _VARIABLE.fullmatch(text)) is None:
            return gap("a shell expression") if braced else text
        value = self._value(found[1] or found[2], (found[3] or " ")[-1], found[4] or "")
        self._size += len(value)
        if self._size > MAX_TEXT:
            raise CliError(f"the variables expand to over {MAX_TEXT >> 20} MiB; give the command itself")
        return value

    def _value(self, name: str, operator: str, other: str) -> str:
        value = self._shell.values.get(name, "~" if name == "HOME" else None)
        if (operator in "-=" and not value) or (operator == "+" and value):
            value = " ".join(_Reader(f'"{other.strip(chr(34))}"', self._shell)._word())
            if operator == "=":
                self._shell.values[name] = value
        elif operator == "+":
            return ""
        return gap(f"${name}") if value is None else value

    def _bracketed(self, opening: str, closing: str) -> str:
        start, depth = self._at, 0
        for found in re.compile(f"[{opening}{closing}]").finditer(self._text, start):
            depth += 1 if found[0] == opening else -1
            if depth == 0:
                self._at = found.end()
                return self._text[start : self._at]
        raise self._unclosed(f"${opening}")

    def _unclosed(self, what: str) -> CliError:
        line = self._text.count("\n", 0, self._at) + 1
        return CliError(f"the {what} on line {line} of the command is never closed; close it")
