"""A program for what a rehearsal asks of transformers: `weights FOLDER` or `generate FOLDER`.

It runs in a process of its own, which keeps torch's threads and messages out of the one that starts the pods.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

NEW_TOKENS = 8


def write_weights(folder: Path) -> str:
    """Random ones for the config in the folder. They are wide, so that each token gets a loss of its own."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    given = (folder / "config.json").read_bytes()
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "config.json").write_bytes(given)
    return ""


def _load(folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    adapter = folder / "adapter_config.json"
    base = json.loads(adapter.read_bytes())["base_model_name_or_path"] if adapter.exists() else folder
    model, found = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, output_loading_info=True)
    if absent := sorted(found["missing_keys"]):
        sys.exit(f"the export lacks {len(absent)} of its model's weights, such as {absent[0]}")
    if adapter.exists():
        from peft import PeftModel

        return PeftModel.from_pretrained(model, folder)
    return model


def generate(folder: Path, *, code: bool) -> str:
    from transformers import AutoTokenizer, GenerationConfig

    model, tokenizer = _load(folder), AutoTokenizer.from_pretrained(folder, trust_remote_code=code)
    prompt = "May we come in?"
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    if stops is None:
        sys.exit("the export names no token at which to stop")
    given = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = model.generate(**given, max_new_tokens=NEW_TOKENS, eos_token_id=stops, **options).logits
    if not all(each.isfinite().all() for each in logits):
        sys.exit("the export gives logits that are not finite")
    names = tokenizer.convert_ids_to_tokens(stops if isinstance(stops, list) else [stops])
    return f"transformers loads the export and writes text, which would end at {' or '.join(map(str, names))}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=("weights", "generate"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--code", action="store_true", help="the tokenizer's own Python may run")
    given = parser.parse_args()
    print(write_weights(given.folder) if given.job == "weights" else generate(given.folder, code=given.code))


if __name__ == "__main__":
    main()
