"""Programs on ndnn's public interface. Run one with `python examples/NAME.py`, or copy it."""
