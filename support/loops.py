"""Estimates the cycles of a kernel's main loop, from its SASS and the throughputs that NVIDIA publishes.

Cycles are per SM, for one iteration of one CTA. Stalls, bank conflicts, the L2 cache and everything outside
the loop are not modelled, so these are bounds and do not predict a run time.
"""

from collections import Counter
from typing import NamedTuple

_SCHEDULERS_PER_SM = 4  # every scheduler has a tensor core, and issues one instruction per cycle
_SHARED_BYTES_PER_CYCLE = 128
# By compute capability, for one HMMA: 16×8×16 in 16 bits, or 16×8×8 in TF32.
_HMMA_CYCLES = {80: 8, 89: 32, 90: 6.5}
_INTEGER_UNIT = "CS2R F2FP FMNMX FSEL FSETP IADD3 IMNMX ISETP LEA LOP3 MOV PRMT SEL SHF VIADDMNMX VIMNMX"
_FLOAT_UNIT = "FADD FFMA FMUL HFMA2 HMUL2 IMAD"
_SHARED_MEMORY_OPCODES = ("LDG", "LDGSTS", "LDS", "LDSM", "SHFL", "STS", "STSM")
_BYTES_PER_THREAD = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class LoopCost(NamedTuple):
    tensor_cycles: float
    issue_cycles: float  # of all other instructions, on the most heavily used pipeline
    shared_cycles: float
    wait_count: int  # for Hopper's asynchronous HGMMA

    @property
    def tensor_core_utilization(self):
        """The fraction of cycles in which tensor cores run, if only shared memory overlaps with them."""
        return self.tensor_cycles / max(self.tensor_cycles + self.issue_cycles, self.shared_cycles)

    @property
    def shared_to_tensor_ratio(self):
        return self.shared_cycles / self.tensor_cycles


def _get_mnemonic(instruction):
    return instruction.opcode.split(".")[0]


def find_main_loop(code):
    """Return the instructions of the shortest loop that contains an MMA."""
    mma_addresses = [
        address for address, instruction in code.items() if _get_mnemonic(instruction) in ("HGMMA", "HMMA")
    ]
    branches = [
        (int(instruction.operands.split()[-1], 16), end)
        for end, instruction in code.items()
        if _get_mnemonic(instruction) == "BRA"
    ]
    loops = [
        (start, end) for start, end in branches if any(start <= address <= end for address in mma_addresses)
    ]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0])
    return [instruction for address, instruction in code.items() if start <= address <= end]


def _get_shared_bytes_per_warp(instruction):
    name, *modifiers = instruction.opcode.split(".")
    if name not in _SHARED_MEMORY_OPCODES or instruction.guard == "@!PT":  # an always-false predicate
        return 0
    if name in ("LDSM", "STSM"):  # the last modifier counts matrices of 8 × 16 bytes
        return 128 * (int(modifiers[-1]) if modifiers[-1].isdigit() else 1)
    return 32 * max([_BYTES_PER_THREAD[key] for key in modifiers if key in _BYTES_PER_THREAD], default=4)


def estimate_loop_cost(code, capability, num_warps):
    body = find_main_loop(code)
    counts = Counter(map(_get_mnemonic, body))
    tensor_cycles = counts["HMMA"] * _HMMA_CYCLES[capability]
    shared_bytes = sum(map(_get_shared_bytes_per_warp, body))
    for instruction in body:
        if _get_mnemonic(instruction) == "HGMMA" and "gdesc[URZ]" not in instruction.operands:
            # A warpgroup of four shares one HGMMA, which reads 32 bytes per operand row from shared memory.
            columns = int(instruction.opcode.split(".")[1].split("x")[1])
            operand_rows = columns + (64 if instruction.operands.split(", ")[1].startswith("gdesc") else 0)
            tensor_cycles += max(columns, 32) / 2
            shared_bytes += operand_rows * 32 / 4
    issue_cycles = max(
        len(body) - counts["HMMA"],
        2 * sum(counts[name] for name in _INTEGER_UNIT.split()),
        (2 if capability == 80 else 1) * sum(counts[name] for name in _FLOAT_UNIT.split()),
    )
    warps_per_scheduler = num_warps / _SCHEDULERS_PER_SM
    wait_count = sum(instruction.opcode.startswith("WARPGROUP.DEPBAR") for instruction in body)
    return LoopCost(
        tensor_cycles * warps_per_scheduler,
        issue_cycles * warps_per_scheduler,
        shared_bytes * num_warps / _SHARED_BYTES_PER_CYCLE,
        wait_count,
    )
