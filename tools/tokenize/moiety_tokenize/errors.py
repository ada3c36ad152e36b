class InputError(Exception):
    """A fault in the user's command or files. The program exits with status 2."""
