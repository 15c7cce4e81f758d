"""A griffe extension: it renders a doctest as code only under the plural heading "Examples"."""

import re
from typing import Any

import griffe


class PluralExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
