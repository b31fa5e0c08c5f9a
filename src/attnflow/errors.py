"""Every error that attnflow raises on purpose. A message names the cause and the fix."""


class AttnflowError(Exception):
    """The root of attnflow's errors."""


class InputError(AttnflowError, ValueError):
    """Something the caller gave cannot be used. The command line exits with status 2."""


class CapacityError(InputError):
    """Capacities are negative, not finite or misshapen."""


class SettingsError(InputError):
    """An option is unknown, contradicts another, or does not fit the model."""


class CorpusError(InputError):
    """A corpus is missing, empty or unreadable."""


class SentenceError(InputError):
    """One sentence cannot be analysed. In a run it fails alone."""


class ModelError(InputError):
    """A model cannot be found or loaded, or does not return usable attention."""


class NoRoomError(ModelError):
    """A model does not fit in its device's memory."""


class DeviceError(ModelError):
    """A GPU has failed, and works again only in a new process."""


class DatabaseError(InputError):
    """A database cannot be opened or written, or is not one that this release may touch."""


class DatabaseUnavailableError(DatabaseError):
    """A database is down or locked. Trying again later may help."""


class FilesError(DatabaseError):
    """A database's folder cannot be found or written, or one of its files is missing or damaged."""


class BrokerError(InputError):
    """Redis cannot be reached, refuses the password, or is full."""


class BrokerUnavailableError(BrokerError):
    """Redis is down or full. Trying again later may help."""


class QueryError(InputError):
    """A query is malformed, or tries to write."""


class UnknownRunError(InputError):
    """The database has no run of that name."""


class RunConflictError(InputError):
    """A run's name is in use for other settings or another corpus."""


class ComparisonError(InputError):
    """Two runs, or two groups, cannot be compared."""


class SolverError(AttnflowError):
    """A flow could not be proved right, so none is returned."""


class RunStoppedError(AttnflowError):
    """A run was cancelled or deleted, or cannot go on."""


class WaitTimeoutError(AttnflowError, TimeoutError):
    """A run was not done in time. It goes on."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".") if lines else type(error).__name__
