"""What Dynamo captures under `replace_sdpa`."""

import torch

from flash_attn_func import replace_sdpa


def compiled_in_the_block(function, *args):
    """The result, and the code of the one graph with its subgraphs."""
    code = []

    def backend(graph_module, _):
        code.extend(m.code for m in graph_module.modules() if isinstance(m, torch.fx.GraphModule))
        return graph_module.forward

    torch.compiler.reset()
    with replace_sdpa():
        return torch.compile(function, backend=backend, fullgraph=True)(*args), "".join(code)
