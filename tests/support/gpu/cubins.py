"""What a cubin says of itself, by NVIDIA's own tool."""

import functools
import re
import subprocess
import tempfile

import triton


@functools.cache
def _dump(cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True)


@functools.cache
def signature(cubin):
    """The kernel's name, the size of each parameter, and the threads that it must be given."""
    text = _dump(cubin, "-elf")
    sizes = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", text)
    ordered = sorted((int(ordinal, 16), int(size, 16)) for ordinal, size in sizes)
    threads = re.search(r"EIATTR_REQNTID\s+Format:\s+\w+\s+Value:\s+(\w+)", text)[1]
    return re.search(r"\.text\.(\w+)", text)[1], [size for _, size in ordered], int(threads, 16)


def spilled_bytes(cubin):
    return int(re.search(r"STACK:(\d+)", _dump(cubin, "-res-usage"))[1])


def tensor_core_loop(cubin):
    """The operations of the shortest loop that has a tensor-core instruction."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", _dump(cubin, "-sass"))
    code = [(int(address, 16), name, rest) for address, name, rest in lines]
    jumps = [(int(rest.split()[-1], 16), end) for end, name, rest in code if name == "BRA"]
    loops = ([name for at, name, _ in code if start <= at <= end] for start, end in jumps)
    return min((loop for loop in loops if {"HMMA", "HGMMA"} & set(loop)), key=len, default=[])
