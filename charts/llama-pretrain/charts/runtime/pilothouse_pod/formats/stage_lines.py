"""What a stage prints. Reports read these lines from stored logs."""

import re

MADE = re.compile(r"pilothouse: result: (.*)")


def say(text: str) -> None:
    print(f"pilothouse: {text}", flush=True)


def say_skipped(stage: str, folder: object) -> None:
    say(f"stage {stage} is skipped: {folder} is complete")


def say_made(text: str) -> None:
    say(f"result: {text}")
