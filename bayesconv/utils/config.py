"""Saving for the small parts of a layer: priors and posteriors."""

import inspect
from typing import Any, Self

import keras

from bayesconv.utils import checks

# The version of what this library writes into `.keras` files, weights files and its own files.
FORMAT_VERSION = 7

register = keras.saving.register_keras_serializable(package="bayesconv")


def check_format(version: int) -> None:
    """Refuses a file from a later format."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This bayesconv reads format versions up to {FORMAT_VERSION}; upgrade it to open "
            f"the file. Received: format_version={version}"
        )


class Configurable:
    """An object that is saved as the arguments it was made with.

    Defaults are saved too, so that a file does not change meaning when a default does.
    """

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        signature = inspect.signature(cls.__init__)
        bound = signature.bind_partial(instance, *args, **kwargs)
        bound.apply_defaults()
        instance._arguments = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                instance._arguments |= value
            elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
                instance._arguments[name] = value
        return instance

    def __init__(self) -> None:
        pass

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return keras.saving.serialize_keras_object(self._arguments)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The inverse of `get_config`."""
        return cls(**keras.saving.deserialize_keras_object(config))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{type(self).__name__}({arguments})"


def resolve(identifier: Any, name: str, base: type, named: dict[str, Any]) -> Any:
    """The instance of `base` that `identifier` is, names, or holds as a saved config."""
    instance = identifier
    if isinstance(instance, dict) and "class_name" in instance:
        instance = keras.saving.deserialize_keras_object(instance)
    elif isinstance(instance, str) and instance in named:
        instance = named[instance]()
    if not isinstance(instance, base):
        public = f"{base.__module__.removesuffix('.base').replace('.weights', '')}.{base.__name__}"
        rule = f"be an instance of `{public}` or one of {', '.join(map(repr, named))}"
        raise checks.refuse(name, rule, identifier)
    return instance
