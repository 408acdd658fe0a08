"""Failures that the user can put right, each told in one line."""

import sys


class UserError(Exception):
    def show(self) -> None:
        print("ndnn:", *str(self).split(), file=sys.stderr)


def reason(error: BaseException) -> str:
    """The first line of what a library said."""
    text = getattr(error, "strerror", None) or str(error)
    return next((line for line in text.splitlines() if any(map(str.isalpha, line))), type(error).__name__).strip()
