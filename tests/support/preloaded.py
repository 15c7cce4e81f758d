"""torch's slow imports, for the server of `forking.py`."""

import gc
import importlib

from .overheads import trim_overheads

SLOW_IMPORTS = "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"

trim_overheads()
for _name in SLOW_IMPORTS:
    importlib.import_module(_name)
gc.freeze()  # or each child's collector would copy the pages that it shares with the server
