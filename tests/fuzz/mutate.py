"""Spoils a legal program. The compiler must then take it or raise `tegula.Error`, and never blame itself."""

import random
import re
import traceback
import warnings

from compare import ROTATION, trace

import tegula

TARGETS = [*ROTATION, "cpu", "vulkan"]
NUMBERS = ["0", "1", "-1", "3", "7", "17", "1000", "65536", "2**31 - 1", "2**31", "-(2**31)", "2**62", "2**64", "0.5"]
VALUES = [*NUMBERS, "None", "True", "()", "'text'", "x", "count", "T.get_thread_binding()", "[1, 2]"]
TYPES = ["bool", "int4", "uint8", "int64", "uint64", "float64", "float4_e2m1fn", "float8_e8m0fnu", "float16", "int33"]
NAMES = [
    ["alloc_shared", "alloc_fragment", "alloc_local", "alloc_global"],
    ["Parallel", "serial", "Pipelined", "unroll", "vectorized", "grid"],
    ["copy", "transpose", "atomic_add", "cumsum", "reduce_sum", "reduce_bitor", "tma_copy", "fill"],
    ["gemm", "wgmma_gemm"],
]
BUFFER = r"\b(?:[fswr]|In|Out|Own|Total)\d+\b"
# Each is a mistake wherever it stands. {0} is a buffer on the chip.
MISTAKES = [
    "T.copy({0})",
    "T.gemm({0}, {0}, x)",
    "{0}[0, 0, 0, 0] = 1",
    "T.fill({0}, 'text')",
    "T.reshape({0}, (1009, 1013))",
    "T.reduce_sum({0}, {0}, dim=5)",
    "T.view({0}, (-1,), 'int33')",
    "T.alloc_shared((x + count, 8), 'float16')",
    "T.alloc_fragment((2**31, 2**31, 4), 'int8')",
    "T.clear({0} + 1)",
    "T.atomic_add(x, 1)",
    "for _ in T.Parallel(4): T.clear({0})",
    "for _ in T.Parallel(4): break",
    "with T.Kernel(1): pass",
    "with T.ws(8): T.clear({0})",
    "T.annotate_layout({{{0}: T.Layout((8, 8), lambda i, j: i)}})",
]


def replace(source, rng, pattern, choices):
    """Puts one of `choices(old text)` in place of one match."""
    matches = list(re.finditer(pattern, source))
    if not matches:
        return source
    match = rng.choice(matches)
    return source[: match.start()] + rng.choice(choices(match[0])) + source[match.end() :]


def scramble(source, rng):
    """A small change, after which the program may or may not be legal."""
    number = r"(?<![\w.])\d+\b"
    lines = [line.strip() for line in source.splitlines() if re.match(r" {8,}(?:T\.|\w+\[).*[^:]$", line)]
    edits = [
        (number, lambda old: NUMBERS),
        (number, lambda old: [str(int(old) + 1), str(int(old) * 2), str(int(old) // 2)]),
        (rf"{number}|\b[ijxy]\b|True|False|{BUFFER}(?! =|:)", lambda old: VALUES),
        (r"\b[ijxy]\b", lambda old: ["i", "j", "x", "i * j", "-i", "T.get_thread_binding()"]),
        (rf"{BUFFER}(?! =|:)", lambda old: re.findall(BUFFER, source)),
        (r'(?<=")b?(?:float|int)\w+(?=")', lambda old: TYPES),
        (r", [^,()\[\]]+(?=[,)\]])", lambda old: ["", old + old]),
        (r"(?m)(?<= {8})T\..*[^:]$", lambda old: [*lines, "break", "continue", "return", "T.sync_threads()"]),
        *((rf"(?<=T\.)(?:{'|'.join(names)})\b", lambda old, names=names: names) for names in NAMES),
    ]
    return replace(source, rng, *rng.choice(edits))


def with_mistake(source, rng):
    """The program with one of MISTAKES before some statement; unchanged if it has no buffer on the chip."""
    buffers = re.findall(r"(?m)^ {8}([fs]\d+) = T.alloc", source)
    if not buffers:
        return source
    buffer = rng.choice(buffers)
    start = source.index("\n", source.index(f"{buffer} = ")) + 1
    mistake = rng.choice(MISTAKES).format(buffer)
    return source[:start] + replace(
        source[start:], rng, r"(?m)^ +(?=\w)(?!else)", lambda old: [f"{old}{mistake}\n{old}"]
    )


def check_mutant(program, seed):
    """What became of a mutant, and a description if that is a failure."""
    warnings.simplefilter("ignore", SyntaxWarning)
    rng = random.Random(seed)
    legal, target = program.source(), rng.choice(TARGETS)
    is_illegal = rng.random() < 0.2
    source = with_mistake(legal, rng) if is_illegal else scramble(legal, rng)
    changes = "\n".join(line for line in source.splitlines() if line not in legal.splitlines())
    heading = f"on {target}, with\n{changes}\n"
    try:
        compile(source, "mutant", "exec")
    except SyntaxError:
        return "not Python", None
    try:
        tegula.lower(trace(source), target, pass_configs=program.pass_configs)
    except tegula.Error as error:
        is_clear = "kernel.py:" in str(error) and "internal error" not in str(error).lower()
        return "refused", None if is_clear else f"{heading}{error}"
    except Exception:
        return "failed", heading + traceback.format_exc(-2)
    return "taken", f"{heading}was taken" if is_illegal and source != legal else None
