"""Reads what a compiled Triton kernel takes from its machine code, for NVIDIA and AMD."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

_NVIDIA_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
_PRODUCT = re.compile(r"\b(UTC\w*MMA|HGMMA|HMMA|v_mfma)")
_SPILL = re.compile(r"\b(LDL|STL|scratch_load|scratch_store)")


class Resources(NamedTuple):
    shared: int  # bytes in a block
    registers: int  # in a thread
    product: str | None  # the matrix instruction
    instructions: int  # in one turn of the loop over wholly visible tiles
    spills: int  # those of them that load or store a spilled register


def resources(kernel):
    registers, code, jumps = (_read_nvidia if "cubin" in kernel.asm else _read_amd)(kernel)
    loop = _interior_loop(code, jumps)
    product = _PRODUCT.search("\n".join(code))
    spills = sum(bool(_SPILL.search(instruction)) for instruction in loop)
    return Resources(kernel.metadata.shared, registers, product and product[0], len(loop), spills)


def _interior_loop(code, jumps):
    """Of the innermost loops with a product, the last serves edge tiles and follows this one. A
    loop ends in a jump backwards, and of nested ones the innermost ends first."""
    loops, end = [], -1
    for source, destination in sorted(jumps.items()):
        body = code[destination : source + 1]
        if destination > end and any(map(_PRODUCT.search, body)):
            loops.append(body)
            end = source
    return loops[-2:][0] if loops else []


def _read_nvidia(kernel):
    """Registers, instructions, and the index that each jump leads to, by its own."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [_NVIDIA_TOOLS / "cuobjdump", "-res-usage", "-sass", file.name]
        environment = os.environ | {"NVDISASM_PATH": str(_NVIDIA_TOOLS)}
        listing = subprocess.check_output(
            command, text=True, env=environment, stderr=subprocess.PIPE
        )
    code = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    branches = (re.search(r"\bBRA\b.*0x([0-9a-f]+)", instruction) for instruction in code)
    jumps = {index: int(found[1], 16) // 16 for index, found in enumerate(branches) if found}
    return int(re.search(r"REG:(\d+)", listing)[1]), code, jumps


def _read_amd(kernel):
    listing, code, labels = kernel.asm["amdgcn"], [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(code)
        elif re.match(r"\t[a-z]", line):
            code.append(line)
    branches = (re.search(r"s_c?branch\w*\s+(\.LBB\w+)", instruction) for instruction in code)
    jumps = {index: labels[found[1]] for index, found in enumerate(branches) if found}
    return int(re.search(r"\.vgpr_count:\s+(\d+)", listing)[1]), code, jumps
