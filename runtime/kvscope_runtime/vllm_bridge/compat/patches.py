"""One process's patches to vLLM: checks that a hook fits, applies it, and notes that it fired."""

import inspect
import pkgutil
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

from kvscope_runtime.contract.engine import MissingHook
from kvscope_runtime.vllm_bridge.compat.hooks import Hook

_ABSENT = object()


class DoesNotFit(RuntimeError):
    """vLLM lacks something that isolation needs."""


class Patches:
    def __init__(self, **roots: object) -> None:
        self.roots = roots
        """The objects at which targets start."""
        self._problems: dict[Hook, str] = {}
        self._silent: dict[object, tuple[Hook, str]] = {}
        self._replaced: list[tuple[object, str, object]] = []

    def fits(self, hook: Hook) -> bool:
        """Whether to apply it. If it does not fit and isolation needs it, this raises."""
        if hook not in self._problems and (problem := self.misfit(hook)):
            self.give_up(hook, problem)
        return hook not in self._problems

    def misfit(self, hook: Hook) -> str | None:
        """Judges the targets that can be reached yet."""
        return next(filter(None, map(self._misfit, (*hook.patches, *hook.uses))), None)

    def give_up(self, hook: Hook, problem: str) -> None:
        if not hook.features:
            raise DoesNotFit(_missing(hook, problem))
        self._problems.setdefault(hook, problem)

    def wrap(self, hook: Hook, owner: Any, name: str, replacement: Callable[..., Any] | None = None) -> Any:
        """Returns what was there. Without a replacement it only watches that.

        The first call is noted by a stand-in that then steps aside, so later calls cost nothing extra.
        """
        stock, token = getattr(owner, name), self._expect(hook, name)
        target = replacement or stock

        def first_call(*args: Any, **kwargs: Any) -> Any:
            if self._silent.pop(token, None) and vars(owner).get(name) is first_call:
                setattr(owner, name, target)
            return target(*args, **kwargs)

        self._set(owner, name, first_call)
        return stock

    def watch_overrides(self, hook: Hook, root: str) -> None:
        """Watches the hook's methods of the root itself, which kvscope's subclass overrides."""
        for target in hook.patches:
            owner, _, name = _path(target).rpartition(".")
            if owner == root:
                self.wrap(hook, self.roots[root], name)

    def put(self, hook: Hook, owner: Any, name: str, value: object) -> Callable[[], object]:
        """Replaces an object. Returns what that must call when vLLM uses it."""
        token = self._expect(hook, name)
        self._set(owner, name, value)
        return lambda: self._silent.pop(token, None)

    def missing(self, occasions: Collection[str] | None = None) -> list[MissingHook]:
        """Those that do not fit. After a self-test with these `occasions`, also those that did not fire."""
        problems = dict(self._problems)
        for hook, name in list(self._silent.values()) if occasions is not None else ():
            if name not in hook.fires_on or hook.fires_on[name] in (occasions or ()):
                problems.setdefault(hook, f"vLLM did not call `{name}`")
        return [_missing(hook, problem) for hook, problem in problems.items()]

    def undo(self) -> None:
        while self._replaced:
            owner, name, before = self._replaced.pop()
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def _expect(self, hook: Hook, name: str) -> object:
        if name not in (_path(target).replace(":", ".").rpartition(".")[2] for target in hook.patches):
            raise LookupError(f"add {name} to the patches of the hook `{hook.name}`")
        self._silent[token := object()] = (hook, name)
        return token

    def _set(self, owner: object, name: str, value: object) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def _misfit(self, target: str) -> str | None:
        path = _path(target)
        root, *steps = path.split(".")
        if path.startswith("+") or not (":" in path or root in self.roots):
            return None
        try:
            found = pkgutil.resolve_name(path) if ":" in path else _follow(self.roots[root], steps)
        except (ImportError, AttributeError) as error:
            return f"{path} cannot be loaded: {error}"
        wanted = target[len(path) :].strip("()").replace(",", " ").split()
        taken = [name for name in inspect.signature(found).parameters if name != "self"] if wanted else []
        return None if taken[: len(wanted)] == wanted else f"{path} takes {taken}, not {wanted}"


def _follow(root: object, steps: list[str]) -> Any:
    """A method that kvscope's subclass overrides is looked up in vLLM's own class."""
    classes = type(root).__mro__
    if len(steps) == 1 and any(steps[0] in vars(each) for each in classes):
        root = next((each for each in classes if not each.__module__.startswith("kvscope")), root)
    return reduce(getattr, steps, root)


def _path(target: str) -> str:
    return target.partition("(")[0]


def _missing(hook: Hook, problem: str) -> MissingHook:
    return MissingHook(hook.name, hook.promise, hook.features, problem)
