"""Faults that a compiler could make, as edits of the text that it wrote. They show what the tester can catch."""

import re


def editing(pattern, replacement):
    """An edit of one place in the kernel, drawn from those that match. It gives None if there is none."""

    def edit(source, rng):
        matches = list(re.compile(pattern).finditer(source, source.index('extern "C" __global__')))
        if not matches:
            return None
        match = rng.choice(matches)
        return source[: match.start()] + replacement(match) + source[match.end() :]

    return edit


EDGE_OF_OUTPUT = r"if \(.*\b[xy] \* .* < .*\) \{(?=\n *(?:tg::move<\d+>\()?Out\d+)"
LAST_SLOT = r"(?<=reading\[0\] == )[1-9](?= \?)"
FIRST_COPY = r"if \([^<\n]*(?:lane|warp)[^<\n]* == 0\) \{(?=\n(?:.*\{\n)* *tg::atomic<tg::Add>)"
SWIZZLED_LOAD = r"(tg::load_matrices<.*) \^ "

# For each, a target and an edit.
FAULTS = {
    "dropped-barrier": ("cuda:sm_80", editing(r"tg::sync_block\(\);", lambda _: "")),
    "dropped-guard": ("cuda:sm_80", editing(EDGE_OF_OUTPUT, lambda _: "if (true) {")),
    "wrong-ring-depth": ("cuda:sm_90a", editing(LAST_SLOT, lambda last: str(int(last[0]) - 1))),
    "doubled-replica-store": ("cuda:sm_80", editing(FIRST_COPY, lambda _: "if (true) {")),
    "wrong-swizzle": ("cuda:sm_80", editing(SWIZZLED_LOAD, lambda load: f"{load[1]} + 0 * ")),
}
