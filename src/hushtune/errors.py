"""The one exception family. A message names the cause and the remedy."""


class HushtuneError(Exception):
    """A user's mistake or a refusal. The command line prints it and exits with status 2."""


class OptionError(HushtuneError):
    """An option is unknown, out of range, or at odds with another."""


class DataError(HushtuneError):
    """Images, labels or a manifest can't be used as they are."""


class ModelError(HushtuneError):
    """A model can't be loaded, or can't be trained with a guarantee."""


class BudgetError(HushtuneError):
    """The work would spend more privacy than its plan or the ledger's cap allows."""


class RunError(HushtuneError):
    """A run folder can't be written, read or resumed."""
