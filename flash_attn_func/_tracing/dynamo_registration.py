"""Imported the first time Dynamo traces a public function: `allow_in_graph` loads all of Dynamo.

Importing the package has defined every leaf by then.
"""

import torch

from .._mods.callables import vocabulary
from .._torch_internals.dynamo import stand_in
from .dynamo_leaves import LEAVES

torch.compiler.allow_in_graph([*LEAVES, stand_in])
torch.compiler.assume_constant_result(vocabulary.name_of)
