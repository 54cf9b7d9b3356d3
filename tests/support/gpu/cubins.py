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


def tensor_core_loop(cubin):
    """The names of the instructions in the shortest loop that uses the tensor cores."""
    return [name for name, _ in _loop(cubin)]


def _loop(cubin):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", _dump(cubin, "-sass"))
    code = [(int(address, 16), name, rest) for address, name, rest in lines]
    jumps = [(int(rest.split()[-1], 16), end) for end, name, rest in code if name == "BRA"]
    loops = ([line[1:] for line in code if start <= line[0] <= end] for start, end in jumps)
    return min((loop for loop in loops if {"HMMA", "HGMMA"} & dict(loop).keys()), key=len)


def overwritten_operands(cubin):
    """The instructions that write a register which an asynchronous product may be reading."""
    running, started, found = [], set(), []
    for name, rest in _loop(cubin) * 2:
        registers = re.match(r"(\S*) R(\d+),(?: R(\d+),)?", rest)
        if name == "HGMMA":
            started |= {int(registers[3]) + i for i in range(4)} if registers[3] else set()
            if "gsb0" in rest:  # the end of a group
                running, started = [*running, started], set()
        elif name == "WARPGROUP" and "DEPBAR" in rest:
            running = running[::-1][: int(rest.split()[-1], 16)][::-1]
        elif registers:
            size = 4 if ".128" in registers[1] else 1 + bool(re.search(r"\.64|WIDE", registers[1]))
            if {int(registers[2]) + i for i in range(size)} & started.union(*running):
                found.append(name + rest)
    return found


def waits_for_every_product(cubin):
    names = [name for name, rest in _loop(cubin) if name == "HGMMA" or "gsb0, 0x0" in rest]
    return names.count("WARPGROUP") >= names.count("HGMMA")
