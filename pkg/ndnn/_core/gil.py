"""ndnn needs the GIL: it guards the recycled arrays, the scratch memory, the thread team and the replays."""

import sys


def require_gil() -> None:
    """Call this once a compiled module is loaded. Free-threaded Python then turns the GIL on, unless told not to."""
    is_gil_enabled = getattr(sys, "_is_gil_enabled", None)  # new in Python 3.13
    if is_gil_enabled and not is_gil_enabled():
        # Naming the package makes `python -m ndnn` print one line, not a traceback.
        raise ImportError("ndnn needs the GIL; run Python without PYTHON_GIL=0 or -X gil=0", name="ndnn")
