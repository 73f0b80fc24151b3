"""Reads a compiled kernel's machine code (SASS)."""

import re
import subprocess
import tempfile
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)\s*([^;]*?)\s*;")
_INSTRUCTION_BYTES = 16
_MAX_GROUPS = 8  # saturates the count of pending groups, so that the search terminates
# The first register that these name is read, not written.
_WRITE_NO_REGISTER = ("BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC")
_PREDICATE_FIRST = ("ATOM", "ATOMG", "LDG", "LOP3", "SHFL")


class Instruction(NamedTuple):
    guard: str  # such as "@P0", or empty
    opcode: str
    operands: str


def _run_cuobjdump(cubin, option):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def get_spilled_bytes(cubin):
    """Return the size of a thread's stack, which holds the spilled registers."""
    return int(re.search(r"STACK:(\d+)", _run_cuobjdump(cubin, "-res-usage"))[1])


def disassemble(cubin):
    return parse_sass(_run_cuobjdump(cubin, "-sass"))


def parse_sass(sass):
    """Return the instructions by address."""
    matches = _INSTRUCTION.findall(sass)
    assert matches, "no instructions"
    return {int(address, 16): Instruction(guard.strip(), *fields) for address, guard, *fields in matches}


def _get_written_registers(instruction):
    name, *modifiers = instruction.opcode.split(".")
    first = re.match(r"(?:P\w+, )?R(\d+)" if name in _PREDICATE_FIRST else r"R(\d+)", instruction.operands)
    if not first or name in _WRITE_NO_REGISTER:
        return set()
    if name == "HGMMA":  # .64xNxK.F32 writes N/2 accumulator registers per thread
        count = int(modifiers[0].split("x")[1]) // 2
    elif name == "LDSM":
        count = int(modifiers[-1]) if modifiers[-1].isdigit() else 1
    elif "128" in modifiers or name == "HMMA":
        count = 4
    else:
        count = 2 if {"64", "WIDE"} & set(modifiers) or instruction.opcode == "CS2R" else 1
    return set(range(int(first[1]), int(first[1]) + count))


def _iterate_successors(address, instruction):
    is_branch = instruction.opcode.startswith("BRA")
    if is_branch:
        yield int(instruction.operands.split()[-1], 16)
    is_conditional = instruction.guard or "," in instruction.operands
    if is_conditional or not (is_branch or instruction.opcode == "EXIT"):
        yield address + _INSTRUCTION_BYTES


def _iterate_in_flight(code, start):
    """Yield every address that may run while the HGMMA at `start` is still reading its operands.

    An HGMMA marked gsb0 commits a group. `WARPGROUP.DEPBAR n` waits until at most n groups are pending.
    """
    pending, visited = [(start + _INSTRUCTION_BYTES, int("gsb0" in code[start].operands))], set()
    while pending:
        address, groups = state = pending.pop()
        if state in visited or address not in code:
            continue
        visited.add(state)
        guard, opcode, operands = code[address]
        if opcode.startswith("WARPGROUP.DEPBAR") and not guard and groups > int(operands.split()[-1], 16):
            continue
        yield address
        groups = min(groups + (opcode.startswith("HGMMA") and "gsb0" in operands), _MAX_GROUPS)
        pending += [(successor, groups) for successor in _iterate_successors(address, code[address])]


def find_register_operands(code):
    """Map the address of each HGMMA whose left operand is in registers to those registers."""
    matches = {
        address: re.match(r"R\d+, R(\d+), gdesc", instruction.operands)
        for address, instruction in code.items()
        if instruction.opcode.startswith("HGMMA")
    }
    return {address: set(range(int(lhs[1]), int(lhs[1]) + 4)) for address, lhs in matches.items() if lhs}


def find_register_races(code):
    """Return the address pairs (HGMMA, instruction that overwrites its left operand before the wait)."""
    return {
        (start, address)
        for start, registers in find_register_operands(code).items()
        for address in _iterate_in_flight(code, start)
        if registers & _get_written_registers(code[address])
    }
