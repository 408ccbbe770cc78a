"""The error that the command line prints without a traceback."""


class UserError(Exception):
    """An invalid input, option or output directory. The message names the cause."""
