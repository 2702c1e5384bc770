"""The errors that users can cause. Each message names the place and the remedy."""


class CascaderError(Exception):
    """Base of every error that is reported without a traceback."""

    exit_status = 1


class InputError(CascaderError, ValueError):
    """A model, configuration, plan file or argument cannot be used."""


class MisuseError(InputError):
    """Options contradict each other."""

    exit_status = 2


class VerificationError(CascaderError):
    """A plan or a compiled model does not do what it claims."""


class LimitError(CascaderError):
    """No plan meets a limit on SRAM, flash or latency."""

    exit_status = 3
