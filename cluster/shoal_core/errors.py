"""Errors whose message is meant for a person: one line with the thing, the limit, the way out."""


class ShoalError(Exception):
    """The base of every error that Shoal reports without a traceback."""


class ConfigError(ShoalError):
    """An option has a value that cannot be served."""


class ModelError(ShoalError):
    """A model cannot be found, read, converted or run."""


class DeviceError(ShoalError):
    """A GPU is missing, or has failed. Only a new process can use it again."""


class RequestError(ShoalError):
    """A request is at fault. `param` names the field, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
