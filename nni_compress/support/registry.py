"""A table of the classes that users can choose by name, and add to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from nni_compress.errors import ConfigError, suggest

_Base = TypeVar("_Base")
_Class = TypeVar("_Class", bound=type)


class Registry(dict[str, type[_Base]]):
    """The subclasses of `base`, by name.

    Args:
        noun: What messages call one, as in `register_masker`.
        argument: The argument with which users choose one.
    """

    def __init__(self, base: type[_Base], noun: str, *, argument: str) -> None:
        super().__init__()
        self._base, self._noun, self._argument = base, noun, argument

    def decorator(self, name: str) -> Callable[[_Class], _Class]:
        if not isinstance(name, str) or not name:
            function = f"register_{self._noun}"
            raise ConfigError(f'{function} needs a name, not {name!r}: @{function}("mine")')

        def register(new: _Class) -> _Class:
            if not self._is_member(new):
                raise ConfigError(
                    f"{new!r} can't be registered: derive it from {self._base.__name__}"
                )
            # Defining a class again, as a notebook does, replaces it.
            taken = self.get(name, new)
            is_built_in = taken.__module__.startswith("nni_compress.")
            if taken is not new and (is_built_in or taken.__qualname__ != new.__qualname__):
                raise ConfigError(f"the name {name!r} belongs to {taken.__name__}; choose another")
            self[name] = new
            return new

        return register

    def find(self, choice: Any, other_forms: str = "") -> type[_Base]:
        """Return the class for a name, or a class itself."""
        if self._is_member(choice):
            return choice  # type: ignore[no-any-return]
        if not isinstance(choice, str):
            forms = f"a {self._noun}'s name, or a subclass of {self._base.__name__}{other_forms}"
            problem = f"must be {forms}"
        elif choice not in self:
            problem = f"no {self._noun} has that name; {suggest(choice, self)}"
        else:
            return self[choice]
        raise ConfigError(
            f"{self._argument} is {choice!r:.80}, but {problem}", path=(self._argument,)
        )

    def _is_member(self, value: Any) -> bool:
        return isinstance(value, type) and issubclass(value, self._base)
