"""`families_on_bridge.py FOLDER` runs beside Megatron-Bridge, on each FOLDER/NAME/case.json, and writes result.json.

For each it makes a model with transformers, imports it, runs the model that the trainer would build, and exports it.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
import time
import traceback
from pathlib import Path

import torch
import transformers
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training.model_load_save import build_and_load_model, temporary_distributed_context
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from model_configs import for_transformers
from safetensors.torch import load_file, save_file

from pilothouse_pod.engines import hf_losses
from pilothouse_pod.engines.bridge import export, library, stages
from pilothouse_pod.engines.bridge.model import open_bridge
from pilothouse_pod.records.proof import read_proof

TOKENS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))
CODE = """open({mark!r}, "w").close()
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig): pass
"""
time.sleep = lambda _: None  # Bridge tries a config that it refuses four times
hf_losses.score = lambda folder: hf_losses.scores_of(folder, None, None)  # a process for each would take minutes


def make(folder, case):
    """Every weight is random and large, norms and biases too, so that a wrong one shows in the logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**for_transformers(case["config"]))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.state_dict().items():
        weight.normal_(mean=float("norm" in name), std=0.15)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(case["config"] | case.get("claims", {})))
    (folder / "own.py").write_text(CODE.format(mark=str(folder.with_name("code-ran"))))
    if case.get("pickled"):
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def quantise(folder, plain, settings):
    """Leaves quantised weights in `folder`, and in `plain` the numbers that they stand for."""
    shutil.copytree(folder, plain)
    weights, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in list(weights.items()):
        if settings["quant_method"] == "fp8" and name.endswith("_proj.weight"):
            scales = 2.0 ** torch.randint(-9, -4, [-(-size // 128) for size in weight.shape])
            each = torch.kron(scales, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
            packed |= {name: (weight / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            weights[name] = (packed[name].float() * each).bfloat16()
        elif settings["quant_method"] == "mxfp4" and name.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            powers = torch.randint(-5, -2, codes.shape[:-1])
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * 2.0 ** powers[..., None]
            weights[name] = torch.where(codes < 8, sizes, -sizes).flatten(2).transpose(1, 2).bfloat16().contiguous()
            packed[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            packed[f"{name}_scales"] = (powers + 127).byte()
    assert packed
    save_file(weights, plain / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if f"{name}_blocks" not in packed}
    save_file(kept | packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def proof_error(checkpoint, model):
    """Between the losses that the import took from its source and those of the trainer's model."""
    proof = read_proof(checkpoint)
    tokens = torch.tensor(proof.tokens)
    logits = model(tokens[:, :-1], torch.arange(tokens.shape[1] - 1).expand(len(tokens), -1), None)
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    return (losses - torch.tensor(proof.losses)).abs().max().item()


def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=transformers.AutoConfig.for_model(**for_transformers(json.loads((folder / "config.json").read_text()))),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=False,
    )
    return model(TOKENS).logits


def provider_of(source, code, overrides=()):
    """As library.py builds it."""
    arguments = argparse.Namespace(
        optimizer_type=None, pretrained_checkpoint=None, task="sft", model=str(source), code=code, compute_dtype="bf16"
    )
    words = ["rng.seed=1", *overrides]
    return process_config_with_overrides(library._starting_config(arguments), cli_overrides=words).model


def trainer_of(source, checkpoint, code, overrides=()):
    """In fp32, where two implementations agree closely."""
    provider = provider_of(source, code, overrides)
    provider.bf16, provider.params_dtype, provider.should_pad_vocab = False, torch.float32, False
    return build_and_load_model(str(checkpoint), provider, use_cpu_init=True)[0].eval()


def with_another_rope(source, checkpoint, case):
    """How far the logits of the trainer, of its export and of the old RoPE are from those of the config meant."""

    def logits_with(config):
        (source / "config.json").write_text(json.dumps(config))
        return logits_of(source)

    with temporary_distributed_context("gloo"):
        trained = trainer_of(source, checkpoint, None, case["words"])(TOKENS, torch.arange(TOKENS.numel())[None], None)
    provider = provider_of(source, None, case["words"])
    config, _, unexpressed = export._as_trained(str(source), vars(provider) | {"seq_length": 48}, None)
    found = {"trainer": trained, "export": logits_with(config), "old": logits_with(case["config"])}
    wanted = logits_with(case["config"] | case["meant"])
    errors = {name: ((each - wanted).abs().max() / wanted.abs().max()).item() for name, each in found.items()}
    return errors | {"unexpressed": unexpressed}


def mapped(source, code, name):
    return open_bridge(str(source), code)._model_bridge.mapping_registry().megatron_to_hf_lookup(name).hf_param


def examine(folder, case):
    source, imported, exported = folder / "source", folder / "imported", folder / "exported"
    make(source, case)
    plain = folder / "plain" if "quantised" in case else source
    if "quantised" in case:
        quantise(source, plain, case["quantised"])
    code = str(source) if case.get("trusted") else None
    flags = [f"--source={source}", *[f"--code={code}"] * bool(code)]
    like = json.dumps(case["config"] | case.get("claims", {}) | case.get("trains", {}))
    with temporary_distributed_context("gloo"):  # the stage would leave its own open, as its process ends there
        if status := stages.main(["import", str(imported), *flags, f"--like={like}"]):
            sys.exit(status)
    checkpoint, wanted = imported / "iter_0000000", logits_of(plain)
    if "words" in case:
        return with_another_rope(source, checkpoint, case)
    with temporary_distributed_context("gloo"):
        model = trainer_of(source, checkpoint, code)
        logits = model(TOKENS, torch.arange(TOKENS.numel())[None], None)
        result = {"parameters": sum(weight.numel() for weight in model.parameters())}
        result["proof_error"] = proof_error(checkpoint, model)
        result["settings"] = {name: getattr(model.config, name) for name in case.get("settings", ())}
        LoRA(target_modules=case["targets"], dim=4)([model], training=False)
        adapted = {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith(".adapter")}
    exported.mkdir()
    stages.main(["export", str(exported), f"--checkpoint={checkpoint}", f"--model={source}", *flags])
    result["mapped"] = [mapped(source, code, name) for name in case.get("names", ())]
    before, after = (load_file(each / "model.safetensors") for each in (plain, exported))
    before = {name: weight for name, weight in before.items() if weight.numel()}
    return result | {
        "trainer_error": ((logits - wanted).abs().max() / wanted.abs().max()).item(),
        "exported": sorted(path.name for path in exported.iterdir()),
        "adapted": sorted(adapted),
        "changed_weights": [name for name in before if name not in after or not torch.equal(before[name], after[name])],
        "export_error": (logits_of(exported) - wanted).abs().max().item(),
    }


def main():
    for path in sorted(Path(sys.argv[1]).glob("*/case.json")):
        said = io.StringIO()
        try:
            with torch.no_grad(), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                outcome = examine(path.parent, json.loads(path.read_text()))
        except SystemExit as stop:
            outcome = {"exit": stop.code, "said": said.getvalue()}
        except Exception:
            outcome = {"crash": traceback.format_exc()}
        outcome["code_ran"] = path.with_name("code-ran").exists()
        path.with_name("result.json").write_text(json.dumps(outcome))


if __name__ == "__main__":  # a save starts a process, which imports this file
    main()
