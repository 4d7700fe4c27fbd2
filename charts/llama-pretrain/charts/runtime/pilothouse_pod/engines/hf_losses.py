"""What transformers computes from a Hugging Face folder: each token's loss, with one layer in memory at a time.

It runs as a program of its own, so that running out of memory, or any fault of a library, costs only the check.
"""

import argparse
import contextlib
import inspect
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.tensor_files import REQUESTS, TensorFiles, return_freed_memory
from pilothouse_pod.engines.weightless import add_placeholders, build_on_meta, placeholder
from pilothouse_pod.records import exit_codes, jsonform
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.proof import Proof, write_proof

_TEXTS = (
    "The tide turned a little after six, and the pilot took the first ship out past the breakwater. She had done it "
    "a thousand times, but the sandbank moved every winter, and she never trusted last year's chart.",
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n    return sum(values) / len(values)"
    "\n\n\nfor size in range(1, 5):\n    print(size, mean(list(range(size))))\n",
    "A ferry carries 120 people and makes 7 crossings a day. If it is three quarters full on each, how many people "
    "does it carry in a week? Each crossing takes 90, so a day has 630, and a week has 4,410.",
    "Le phare se dresse au bout de la jetée. Der Leuchtturm steht am Ende der Mole. El faro está al final del muelle. "
    "Each of these sentences says the same thing: the lighthouse stands at the end of the pier.",
)
_SEEDED_TOKENS = 64  # in each sequence, for a model without a tokenizer


@dataclass(frozen=True, kw_only=True)
class Scores:
    tokens: tuple[tuple[int, ...], ...] = ()
    losses: tuple[tuple[float, ...], ...] = ()
    missing: tuple[str, ...] = ()  # weights that transformers does not find, or finds in another shape
    failure: str = ""  # why there is nothing else


def score(model: Path, *, adapter: Path | None = None, tokens: Sequence[Sequence[int]] = ()) -> Scores:
    """On those sequences, or else on some of our own."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "scores.json")
        Path(folder, "tokens.json").write_text(json.dumps(tokens))
        flags = [f"--tokens={folder}/tokens.json", *([f"--adapter={adapter}"] if adapter else [])]
        # The supervisor would take what it prints for the stage's own errors.
        done = subprocess.run([sys.executable, "-m", __spec__.name, model, out, *flags], capture_output=True)
        if done.returncode == -signal.SIGTERM:
            sys.exit(exit_codes.INTERRUPTED)
        if done.returncode == -signal.SIGKILL:
            return Scores(failure="it was killed, most likely for lack of memory")
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return Scores(failure=f"it ended with code {done.returncode}: {last:.200}")
        return jsonform.load(Scores, json.loads(out.read_bytes()))


def prove_source(source: Path, checkpoint: Path) -> None:
    """Gives an imported checkpoint the source's losses as its proof, which the trainer checks before its first step."""
    scores = score(source)
    if scores.losses:
        write_proof(checkpoint, Proof(tokens=scores.tokens, losses=scores.losses, writer="import"))
    else:
        why = scores.failure or f"it does not find {scores.missing[0]}"
        say(f"warning: the import cannot be checked, as transformers could not score its source ({why})")


class _Weights:
    """A folder's weights as transformers' own loading names, joins and dequantises them."""

    def __init__(self, folder: Path, config: Any) -> None:
        self.config, self._files = config, TensorFiles(folder)
        self._quantised = vars(config).pop("quantization_config", None) or {}
        if self._quantised.get("quant_method") not in (None, "fp8", "mxfp4"):
            raise ValueError(f"it is quantised by {self._quantised['quant_method']}")
        self._model = self.new_model()
        scales = ("_scale_inv", "_scales") if self._quantised else ()
        self._stored = {name.removesuffix("_blocks"): name for name in self._files if not name.endswith(scales)}
        for tied, original in self._model.all_tied_weights_keys.items():
            if original in self._stored or tied in self._stored:
                self._stored.setdefault(tied, original)
                self._stored.setdefault(original, tied)

    def new_model(self) -> Any:
        import torch
        from transformers import AutoModelForCausalLM

        plain = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
        model = build_on_meta(lambda: AutoModelForCausalLM.from_config(self.config, dtype=torch.float32, **plain))
        if [type(model).__name__] != self.config.architectures:
            raise ValueError(f"it has no class {self.config.architectures}")
        return model.eval()

    def missing(self) -> list[str]:
        found = self._load({name: self._read(name, outline=True) for name in self._stored}, "meta")
        self._model._adjust_missing_and_unexpected_keys(found)
        return sorted({*found.missing_keys, *(name for name, *_ in found.mismatched_keys)})

    def read(self, module: str) -> dict[str, Any]:
        names = [name for name in self._stored if name.startswith(f"{module}.")]
        with ThreadPoolExecutor(REQUESTS) as threads:
            return dict(zip(names, threads.map(self._read, names), strict=True))

    def convert(self, module: str, stored: dict[str, Any], device: str) -> dict[str, Any]:
        missing = self._load(stored, device).missing_keys
        loaded: dict[str, Any] = self._model.get_submodule(module).state_dict()
        self._model.get_submodule(module).to("meta")
        if any(f"{module}.{name}" in missing for name in loaded):
            raise ValueError(f"the weights of {module} are stored under other names")
        return loaded

    def _load(self, stored: dict[str, Any], device: str) -> Any:
        import torch
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import convert_and_load_state_dict_in_model as load
        from transformers.modeling_utils import LoadStateDictConfig

        mapping = get_model_conversion_mapping(self._model)
        config = LoadStateDictConfig(device_map={"": device}, dtype=torch.float32, weight_mapping=mapping)
        more = {"tp_plan": None} if "tp_plan" in inspect.signature(load).parameters else {}
        return load(self._model, stored, config, **more)[0]

    def _read(self, name: str, outline: bool = False) -> Any:
        get, stored = self._files.outline if outline else self._files.__getitem__, self._stored[name]
        weight = get(stored)
        if stored.endswith("_blocks"):
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(weight, get(f"{name}_scales"))
        if f"{stored}_scale_inv" in self._files and not outline:
            rows, columns = self._quantised["weight_block_size"]
            scales = get(f"{stored}_scale_inv").float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            return (weight.float() * scales[: weight.shape[0], : weight.shape[1]]).bfloat16()
        return weight


def _parts(module: Any, layers: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules that are loaded as one: each layer, and each other module that has weights."""
    for name, child in module.named_children():
        if type(child).__name__ in layers or list(child.parameters(recurse=False)):
            yield prefix + name, child
        else:
            yield from _parts(child, layers, f"{prefix}{name}.")


@contextlib.contextmanager
def _loading_in_turn(model: Any, weights: _Weights, device: str) -> Iterator[None]:
    """Each part gets its weights as it is called, and loses them as it returns. Meanwhile the next one's are read."""
    parts = dict(_parts(model, model._no_split_modules or ()))
    waiting = list(parts)
    reading: dict[str, Future[dict[str, Any]]] = {}

    def add_hooks(name: str, part: Any) -> None:
        tensors = part.state_dict(keep_vars=True)  # taken before an adapter renames them

        def fill(*_: object) -> None:
            stored = reading.pop(name).result() if name in reading else weights.read(name)
            waiting[:] = [other for other in waiting if other != name]
            if waiting and not reading:
                reading[waiting[0]] = thread.submit(weights.read, waiting[0])
            for key, data in weights.convert(name, stored, device).items():
                tensors[key].data = data

        def empty(*_: object) -> None:
            for tensor in tensors.values():
                tensor.data = placeholder(tensor, device)

        part.register_forward_pre_hook(fill)
        part.register_forward_hook(empty)

    with ThreadPoolExecutor(1) as thread:
        for name, part in parts.items():
            add_hooks(name, part)
        yield
    if waiting:  # its weights may have been used all the same, as zeros
        raise ValueError(f"the model never calls {waiting[0]}")


def _losses(adapter: Path | None, weights: _Weights, tokens: Sequence[Any], device: str) -> Scores:
    """In fp32, which is also far faster than bf16 on most CPUs."""
    import torch

    model = weights.new_model()
    add_placeholders(model, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in tokens], batch_first=True).to(device)
    with _loading_in_turn(model, weights, device), torch.no_grad():
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, str(adapter), torch_device=device)
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits
    rows = (logits.logsumexp(-1) - logits.gather(-1, ids[:, 1:, None])[..., 0]).tolist()
    losses = tuple(tuple(row[: len(each) - 1]) for row, each in zip(rows, tokens, strict=True))
    return Scores(tokens=tuple(map(tuple, tokens)), losses=losses)


def _own_tokens(folder: Path, vocabulary: int) -> list[list[int]]:
    import torch
    from transformers import AutoTokenizer

    with contextlib.suppress(Exception):  # the tokenizers library raises a bare Exception
        tokens: list[list[int]] = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(_TEXTS).input_ids
        if all(len(each) > 16 and max(each) < vocabulary for each in tokens):
            return tokens
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (len(_TEXTS), _SEEDED_TOKENS), generator=seeded).tolist()


def register_kimi() -> None:
    """Kimi K2 is a DeepSeek V3 under a model_type that transformers lacks."""
    from transformers import CONFIG_MAPPING

    if "kimi_k2" not in CONFIG_MAPPING and "deepseek_v3" in CONFIG_MAPPING:
        CONFIG_MAPPING.register("kimi_k2", CONFIG_MAPPING["deepseek_v3"])


def scores_of(folder: Path, adapter: Path | None, tokens: Sequence[Sequence[int]] | None) -> Scores:
    import torch
    from transformers import AutoConfig

    return_freed_memory()
    register_kimi()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type == "kimi_k2":  # transformers joins the experts' weights by the type
        config.model_type = "deepseek_v3"
    weights = _Weights(folder, config)
    if missing := weights.missing():
        return Scores(missing=tuple(missing))
    tokens = tokens or _own_tokens(folder, weights.config.get_text_config().vocab_size)
    if torch.cuda.is_available():
        torch.backends.cuda.matmul.allow_tf32 = False
        with contextlib.suppress(RuntimeError):  # a layer of experts may not fit
            return _losses(adapter, weights, tokens, "cuda")
    return _losses(adapter, weights, tokens, "cpu")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser()
    for name in ("model", "out", "--adapter", "--tokens"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args(argv)
    try:
        scores = scores_of(arguments.model, arguments.adapter, json.loads(arguments.tokens.read_bytes()))
    except Exception as error:
        scores = Scores(failure=f"{' '.join(str(error).split()) or type(error).__name__:.200}")
    arguments.out.write_bytes(jsonform.dump(scores))


if __name__ == "__main__":
    main(sys.argv[1:])
