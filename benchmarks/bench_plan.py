"""How long `pilothouse plan` takes as a whole command, beside `pilothouse render`, which it cannot beat."""

import sys

from harness import Figure, interleaved_medians, program

PILOTHOUSE = (sys.executable, "-m", "pilothouse")
SUGGEST = ("--gpus", "4096", "--suggest")
# Name -> the command's words, and the targets in seconds and as a multiple of a render.
CASES = {
    "plan, headline run": (("plan",), 1.0, 1.5),
    "suggestions for 4,096 GPUs, Llama 3.1 405B": (("plan", *SUGGEST), 3.0, 4.0),
    "suggestions for 4,096 GPUs, Qwen3 235B": (("plan", "qwen3-235b-a22b-fp8mx", *SUGGEST), 3.0, 6.0),
}


def measure() -> list[Figure]:
    commands = [("render",), *(words for words, _, _ in CASES.values())]
    render_s, *times = interleaved_medians(*(program([*PILOTHOUSE, *words]) for words in commands), rounds=5)
    return [
        Figure(name, time_s / render_s, "x", ratio, f"{time_s:.2f} s (aim: {aim_s:g} s); render takes {render_s:.2f} s")
        for (name, (_, aim_s, ratio)), time_s in zip(CASES.items(), times, strict=True)
    ]
