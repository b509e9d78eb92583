"""The base of all config classes: pydantic validates, and only `ConfigError` escapes."""

import difflib
import itertools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from typing_extensions import Self

from lightning_rtx._errors import ConfigError

S = TypeVar("S", bound="Settings")


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    if isinstance(value, str):
        # YAML reads 1e4 as text, and people quote numbers.
        try:
            return float(value)
        except ValueError:
            raise ValueError("Input should be a number, such as 2, 0.5 or 1e4") from None
    return value


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def one_of(choices: str) -> WrapValidator:
    """Give a union one error that names its choices, where pydantic would give one for each."""

    def validate(value: object, inner: ValidatorFunctionWrapHandler) -> object:
        try:
            return inner(lower_case(value))
        except ValidationError:
            raise ValueError(f"Input should be {choices}") from None

    return WrapValidator(validate)


def _name(value: object) -> object:
    return str(value) if type(value) is int else value  # a Sequential's layers have numbers


def listed(value: object) -> object:
    """Read a single item as a list of one, and an empty key in a file as an empty list."""
    if isinstance(value, set | frozenset):  # a set's order differs between ranks
        return sorted(value, key=str)
    return [] if value is None else [value] if isinstance(value, str | int) else value


_MOST_COUNT, _MOST_NUMBER, _MOST_NAMES = 10**12, 1e38, 10_000
Count = Annotated[int, Field(ge=1, le=_MOST_COUNT), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, le=_MOST_COUNT), BeforeValidator(_number)]
_Finite = Field(le=_MOST_NUMBER, allow_inf_nan=False)
NonNegative = Annotated[float, Field(ge=0), _Finite, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), _Finite, BeforeValidator(_number)]
Streams = Annotated[Count, Field(le=64)]
Megabytes = Annotated[Positive, Field(le=1_000_000)]
_Name = Annotated[str, Field(min_length=1), BeforeValidator(_name)]
Names = Annotated[list[_Name], Field(max_length=_MOST_NAMES), BeforeValidator(listed)]


class _Shortener(reprlib.Repr):
    """Shows the start of a long value. Python refuses to print an integer of many digits."""

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if abs(x) < 10**40 else f"an integer of {x.bit_length():,} bits"


_shortener = _Shortener()
_shortener.maxstring = _shortener.maxother = 200
_shortener.maxlist = _shortener.maxtuple = _shortener.maxdict = 16
shown = _shortener.repr


def near_names(name: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, list(known), n=5, cutoff=0.5)


def unknown_name(kind: str, name: object, known: Iterable[str], prefix: str = "") -> ConfigError:
    """Build the error for a name that is not among `known`. It suggests the nearest one."""
    spelt = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), spelt, n=1)
    hint = f" Did you mean '{prefix}{spelt[nearest[0]]}'?" if nearest else ""
    allowed = ", ".join(spelt.values())
    return ConfigError(f"Unknown {kind} '{prefix}{name}'.{hint} Allowed: {allowed}.")


class Settings(BaseModel):
    """A group of settings whose fields are validated on construction and on assignment."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, use_attribute_docstrings=True
    )
    prefix: ClassVar[str] = ""
    """The text that messages put before a field's name, such as `ring.`."""
    error: ClassVar[type[ConfigError]] = ConfigError

    def __init__(self, /, **fields: Any) -> None:
        for name, following in itertools.pairwise(fields):
            if following.isdigit() and fields[following] is None:  # as `{a: 0,5}` is read
                raise self.error(
                    f"{self.prefix}{name}={fields[name]},{following} is not allowed: write a "
                    "number with a decimal point, and no comma."
                )
        fields = {name: self._validated(name, value) for name, value in fields.items()}
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise self._as_config_error(error, fields) from None

    def __setattr__(self, name: str, value: Any) -> None:
        value = self._validated(name, value)
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise self._as_config_error(error, {name: value}) from None

    def __copy__(self) -> Self:
        """Copy deeply, so that two configs never share a section or a list."""
        return self.__deepcopy__()

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Give the fields that are newer than the pickle their defaults."""
        super().__setstate__(state | {"__dict__": dict(type(self)()) | state["__dict__"]})

    def _check(self) -> None:
        """Raise if fields conflict. This runs at setup, so they may be assigned in any order."""

    @classmethod
    def _validated(cls, name: str, value: Any) -> Any:
        """Refuse an unknown name, and build a nested section so that it reports its own errors."""
        if name not in cls.model_fields:
            raise cls.error(*unknown_name("setting", name, cls.model_fields, cls.prefix).args)
        section = cls.model_fields[name].annotation
        if not (isinstance(section, type) and issubclass(section, Settings)):
            return value
        if isinstance(value, section):
            return value.model_copy(deep=True)
        if value is None:  # an empty section in a YAML file
            return section()
        if not isinstance(value, Mapping):
            raise section.error(
                f"{name}={shown(value)} is not allowed: a section is a mapping with any of the "
                f"keys {', '.join(section.model_fields)}."
            )
        return section(**{str(key): item for key, item in value.items()})

    @classmethod
    def _as_config_error(cls, error: ValidationError, given: Mapping[str, Any]) -> ConfigError:
        faults = []
        for fault in error.errors()[:10]:
            name = str(fault["loc"][0])
            allowed = fault["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            faults.append(f"{cls.prefix}{name}={shown(given[name])} is not allowed: {allowed}.")
        return cls.error(" ".join(dict.fromkeys(faults)))


def check(settings: Settings) -> None:
    """Raise if the fields conflict, or if an edit in place has made a list invalid."""
    type(settings)(**dict(settings))._check()


def changed(settings: Settings) -> dict[str, Any]:
    """Return the fields that differ from their defaults.

    Whether a field was given says nothing, since a saved file gives them all.
    """
    return settings.model_dump(exclude_defaults=True)


def merge(config: S, fields: Mapping[str, Any], given_to: str) -> S:
    """Combine a config's section with a constructor's `fields`, and raise where they differ."""
    ours, theirs = changed(config), type(config)(**fields)
    for name in ours.keys() & fields.keys():
        if ours[name] != getattr(theirs, name):
            raise config.error(
                f"{config.prefix}{name} is {ours[name]!r} in the config and {fields[name]!r} in "
                f"{given_to}. Set it in one place."
            )
    return type(config)(**{**ours, **fields})


def flatten(settings: Settings) -> dict[str, Any]:
    """Return every value under its dotted name, for the ranks to compare."""
    found: dict[str, Any] = {}
    for name, value in settings:
        found |= flatten(value) if isinstance(value, Settings) else {settings.prefix + name: value}
    return found
