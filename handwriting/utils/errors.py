"""The exception that commands report without a traceback."""


class UserError(Exception):
    """An error that the user can fix. The message names the file or key, the cause and the fix."""
