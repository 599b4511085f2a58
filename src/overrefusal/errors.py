"""Errors whose messages name the cause and say what to do next."""


class OverrefusalError(Exception):
    """Something the user can put right. The command line prints it and exits with status 2."""


class SettingsError(OverrefusalError):
    """An option's value is wrong, or contradicts another."""


class DataError(OverrefusalError):
    """A file of prompts, a source or a built dataset is malformed or is not what was frozen."""


class SourceUnavailableError(DataError):
    """A pinned source could not be fetched."""


class ModelError(OverrefusalError):
    """The model cannot be loaded, or cannot take this input."""


class ServerError(OverrefusalError):
    """A server cannot be reached, or turned a request down."""


class TooLongError(ServerError):
    """One request does not fit the served model's context."""


class ServerBusyError(ServerError):
    """The request may be right: the server was overloaded or failing."""


class VectorError(OverrefusalError):
    """A steering vector cannot be read or learned, or does not fit the model."""


class JudgeError(OverrefusalError):
    """A judge cannot be loaded, or gave no usable label."""


class RunError(OverrefusalError):
    """A run folder cannot be read, written or resumed."""


class PublishError(OverrefusalError):
    """The Hub did not take the dataset."""
