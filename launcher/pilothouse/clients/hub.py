"""Hugging Face's Hub."""

from pilothouse.errors import InputError


def config_of(name: str, token: str | None = None) -> str:
    """The path of a model's config.json, in the user's cache."""
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(name, "config.json", token=token or None))
    except Exception as error:  # the client's errors differ between its releases, and some are its HTTP library's
        status = getattr(getattr(error, "response", None), "status_code", None)
        why = f"answered {status}" if status else f"cannot be reached ({type(error).__name__})"
        raise InputError(
            f"--model {name} is no folder here, and Hugging Face {why}; check the name, set HF_TOKEN for a gated "
            "model, or give its config.json"
        ) from error
