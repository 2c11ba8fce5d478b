"""Checks, with no GPU, that ptxas leaves the registers of a running wgmma alone. It has been seen not to."""

import re
import subprocess
import tempfile

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?(\S+) ?(.*?) ?;")
MOST_GROUPS = 8  # Older ones are taken to have finished, which keeps the states of a loop few.


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(["cuobjdump", "-sass", file.name], text=True)


def registers_in(operands):
    return {int(number) for number in re.findall(r"\bR(\d+)", operands)}


def accumulators(opcode, operands):
    columns, kind = re.match(r"\w+\.64x(\d+)x\d+(?:\.(\w+))?", opcode).groups()
    first = int(re.match(r"R(\d+)", operands)[1]) if not operands.startswith("RZ") else 255
    return frozenset(range(first, first + int(columns) // (4 if kind == "F16" else 2)))


def first_hazard(function):
    """Follows every path. A state is the accumulators of each running group, and then of the open one."""
    code = {int(match[1], 16): match for match in INSTRUCTION.finditer(function)}
    pending, seen = [(0, (frozenset(),))], set()
    while pending:
        address, groups = state = pending.pop()
        if state in seen or address not in code:
            continue
        seen.add(state)
        _, predicate, opcode, operands = code[address].groups()
        if re.match(r"[HQI]GMMA", opcode):
            groups = (*groups[:-1], groups[-1] | accumulators(opcode, operands))
            groups = (*groups, frozenset())[-MOST_GROUPS:] if "gsb0" in operands else groups
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(",")[1], 16) :]
        elif registers_in(operands) & frozenset().union(*groups):
            return code[address][0]
        if opcode.startswith("BRA"):
            pending.append((int(operands.split()[-1], 16), groups))
        if predicate or not (opcode.startswith(("EXIT", "RET")) or re.fullmatch(r"BRA 0x\w+", f"{opcode} {operands}")):
            pending.append((address + 16, groups))
    return None


def find_hazard(cubin):
    """An instruction that names an accumulator before the wait for its product, or None."""
    return next(filter(None, map(first_hazard, disassemble(cubin).split("Function :")[1:])), None)
