"""Finds the collectives and messages that a rank has begun and not finished."""

from typing import Final

PROBE: Final = "the collectives probe"
