"""The errors that the package raises, and the warnings that it gives once."""

import warnings


class RTXError(Exception):
    """The base of every error of this package."""


class ConfigError(RTXError, ValueError):
    """A setting or an argument is invalid, or conflicts with another."""


class RingError(RTXError):
    """The ranks cannot exchange gradients: a peer is lost, or they disagree on what to send."""


class AgreedRingError(RingError):
    """All ranks have found the same fault, and the link is sound."""


class SaveError(RTXError, OSError, RuntimeError):
    """A checkpoint could not be written. It is of both kinds that the stock writers raise."""

    def __str__(self) -> str:
        return str(self.args[0])  # an `OSError` with an `errno` would show only that


class UnfinishedSaveError(RTXError, FileNotFoundError):
    """The save into a folder was cut short, so it lacks files that a stock load would miss too."""


class DivergenceError(RTXError):
    """So many steps in a row were skipped that the run cannot be expected to recover."""


class ElasticityError(RTXError):
    """The global batch cannot be held."""


class ElasticityConfigError(ElasticityError, ConfigError):
    """An elasticity setting is invalid, or conflicts with the loader or a checkpoint."""


class ElasticityIncompatibleWorldSize(ElasticityError):
    """The global batch cannot be split over this number of ranks."""


class AgreedError(Exception):
    """Marks an error of torch's own kind that every rank raises at the same point."""


AGREED_ERRORS = AgreedRingError | UnfinishedSaveError | DivergenceError | AgreedError
"""Every rank raises these, at the same point."""


class WarnOnce:
    """Gives each warning once in a run. Python's own filter forgets them whenever it is changed."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def has_given(self, message: str) -> bool:
        return message in self._given

    def __call__(self, message: str, *values: object) -> None:
        """`values` fill the message's placeholders, and do not make it a new one."""
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message.format(*values) if values else message, stacklevel=1)


def plural(noun: str, count: int) -> str:
    """Return the noun as a message needs it for so many."""
    return noun if count == 1 else f"{noun}s"
