"""The blocks, which hold for one thread."""

from __future__ import annotations

from ..._settings import Block, Settings
from .modes import ExactLayers, OurSdpa


class SdpaBlock(Block):
    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=outer.backend, sdpa=OurSdpa, layers=outer.layers)


class ExactBlock(Block):
    def _changed(self, outer: Settings) -> Settings:
        return Settings(backend=outer.backend, sdpa=outer.sdpa, layers=ExactLayers)
