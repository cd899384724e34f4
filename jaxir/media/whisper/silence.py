"""Tells a window without speech. Left to itself, Whisper writes "you" or "Thank you." for one."""

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

_GROUPS = 8  # of neighbouring bands
_BLUR, _SHORTEST, _LONGEST = 5, 11, 101  # in frames of 10 ms
_LEAST_RISE = 0.6  # in decades of power

Levels = Float[np.ndarray, "frames bands"]


def is_steady(levels: Levels) -> bool:
    """Whether nothing rises and falls at the pace of syllables. Hiss, hum, tones and clicks do not."""
    groups = np.stack([each.mean(1) for each in np.array_split(levels, _GROUPS, 1)], 1)
    blurred = _around(groups, _BLUR).mean(2)
    return bool((_lasting(blurred, _SHORTEST) - _lasting(blurred, _LONGEST)).max() < _LEAST_RISE)


def is_made_up(no_speech: float, logprob: float) -> bool:
    """The model doubts both that anything was said and what it wrote. These are its authors' thresholds."""
    return no_speech > 0.6 and logprob < -1


def _lasting(levels: Levels, frames: int) -> Levels:
    """With every peak that is briefer than this cut off."""
    return _around(_around(levels, frames).min(2), frames).max(2)


def _around(levels: Levels, frames: int) -> Float[np.ndarray, "frames bands around"]:
    return sliding_window_view(np.pad(levels, ((frames // 2,), (0,)), "symmetric"), frames, 0)
