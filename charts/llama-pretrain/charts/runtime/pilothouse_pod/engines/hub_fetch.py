"""Downloads a repository's config and tokenizer, and no weights, into the Hub cache.

node/hub.py reads the exit code: 3 if the repository is missing or forbidden, 4 if the image has no Hub client, and 1
for any other failure.
"""

import sys

SMALL_FILES = ["*.json", "*.py", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def main(repo: str) -> int:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        return 4
    name, _, revision = repo.partition("@")
    try:
        snapshot_download(name, revision=revision or None, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"])
    except Exception as error:  # the client's errors differ between the images' versions
        print(f"{type(error).__name__}: {' '.join(str(error).split())}"[:400])
        status = getattr(getattr(error, "response", None), "status_code", None)
        return 3 if status in (401, 403, 404) or type(error).__name__ == "HFValidationError" else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
