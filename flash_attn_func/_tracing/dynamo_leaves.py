"""The functions that Dynamo must put in its graph whole. Importing this does not load Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

LEAVES: list[Callable[..., Any]] = []
