"""Process groups by name, which is how an operator can be told of one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .lookup import private, require

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def group_named(name: str) -> ProcessGroup:
    # Looked up late, as a build of torch may have no torch.distributed.
    resolve = private("torch._C._distributed_c10d._resolve_process_group", "sequence parallelism")
    require(resolve)
    try:
        return resolve(name)
    except RuntimeError:
        raise RuntimeError(
            "the process group of this attention call has been destroyed, or did not come from "
            "init_process_group, new_group or a device mesh"
        ) from None
