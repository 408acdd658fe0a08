"""What the gradients share."""

from types import SimpleNamespace


def record(wrt, arguments, **gradients):
    """A field is None if its entry in `arguments` is, or if `wrt` leaves it out."""
    wanted = gradients if wrt is None else [wrt] if isinstance(wrt, str) else wrt
    fields = {
        name: value if name in wanted and arguments[name] is not None else None for name, value in gradients.items()
    }
    return SimpleNamespace(**fields)
