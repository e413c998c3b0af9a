"""Follows a script's `if`, so that the variables of two branches are never mixed."""

from dataclasses import dataclass, field

from kvscope.cli.importing.gaps import gap_in

Variables = tuple[dict[str, str], set[str]]
"""The values, and the names that are exported."""


@dataclass
class _If:
    before: Variables
    tests: list[list[str]] | None = field(default_factory=list)
    """The commands of the condition that is being read."""
    is_settled: bool = False
    skips: bool = False
    after: Variables | None = None
    """What the first branch that may run has left."""


class Branches:
    """If a condition is not known, every branch is read, and the first one's variables hold afterwards."""

    def __init__(self) -> None:
        self._open: list[_If] = []
        self.has_guessed = False

    def passes_over(self, words: list[str]) -> bool:
        if self._open and (tests := self._open[-1].tests) is not None:
            tests += [words] if words else []
            return True
        return any(each.skips for each in self._open)

    def follow(self, keyword: str, now: Variables) -> Variables:
        """Gives the variables that hold after this keyword."""
        if keyword == "if":
            self._open.append(_If(_copy(now)))
        if not self._open:
            return now
        inner = self._open[-1]
        if keyword == "!":
            self.passes_over([keyword])
        elif keyword == "then":
            holds, inner.tests = _holds(inner.tests or []), None
            inner.skips = inner.is_settled or holds is False
            inner.is_settled |= holds is True
            self.has_guessed |= holds is None and not self.passes_over([])
        elif keyword in ("elif", "else"):
            inner.after = inner.after or (None if inner.skips else now)
            inner.tests, inner.skips = [] if keyword == "elif" else None, inner.is_settled
            return _copy(inner.before)
        elif keyword == "fi":
            return self._open.pop().after or now
        return now


def _copy(variables: Variables) -> Variables:
    return dict(variables[0]), set(variables[1])


def _holds(tests: list[list[str]]) -> bool | None:
    match tests:
        case [words] if gap_in(" ".join(words)):
            return None
        case [["[" | "[[", "-z" | "-n" as operator, text, "]" | "]]"]]:
            return bool(text) == (operator == "-n")
        case [["[" | "[[", left, "=" | "==" | "!=" as operator, right, "]" | "]]"]] if "*" not in right:
            return (left == right) == (operator != "!=")
    return None
