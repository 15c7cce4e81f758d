"""What a `with` block sets for the calls inside it, and for their reruns in a checkpoint."""

from .blocks import Block, drive
from .modes import OurMode, run_inside, run_outside
from .overrides import Overrides
from .proof import require_faithful_reruns, require_proven_reruns
from .state import Settings, run_on, this_thread

__all__ = [
    "Block",
    "OurMode",
    "Overrides",
    "Settings",
    "drive",
    "require_faithful_reruns",
    "require_proven_reruns",
    "run_inside",
    "run_on",
    "run_outside",
    "this_thread",
]
