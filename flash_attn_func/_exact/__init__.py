"""Right derivatives of every order for the layers around attention. docs/exact.md has the list."""

from .routing import call_exactly
from .spellings import ENTRIES_OF, REWRITTEN

__all__ = ["ENTRIES_OF", "REWRITTEN", "call_exactly"]
