"""Right derivatives of every order for the layers around attention. docs/exact.md has the list."""

from .proof import UNREACHED
from .routing import call_exactly, may_be_differentiated
from .spellings import ENTRIES_OF, REWRITTEN

__all__ = ["ENTRIES_OF", "REWRITTEN", "UNREACHED", "call_exactly", "may_be_differentiated"]
