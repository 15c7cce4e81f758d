"""From the callables `score_mod` and `mask_mod` to a problem's program."""

from .attach import with_program
from .recorder import MaskMod, ScoreMod, record, recording_of, traced_recording
from .recording import Recording
from .vocabulary import is_refusal

__all__ = [
    "MaskMod",
    "Recording",
    "ScoreMod",
    "is_refusal",
    "record",
    "recording_of",
    "traced_recording",
    "with_program",
]
