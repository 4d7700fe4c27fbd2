"""Makes tiny models and scores exports, in NeMo's environment: `nemo_models.py FUNCTION ARGUMENT...` prints JSON."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

VOCAB = 512
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 16384,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": [1, 2],
    "pad_token_id": 3,
    "tie_word_embeddings": False,
}


def _llama4(**text):
    """As Meta publishes it: the language model inside one that also sees."""
    text["torch_dtype"] = "bfloat16"
    text |= SHAPE | {"intermediate_size": 96, "intermediate_size_mlp": 128, "num_local_experts": 2}
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    return transformers.Llama4ForConditionalGeneration(
        transformers.Llama4Config(text_config=text, vision_config=vision)
    )


def _plain(config, **more):
    return transformers.AutoModelForCausalLM.from_config(config(**SHAPE | more, intermediate_size=128))


_SCALING = {"rope_type": "llama3", "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
MODELS = {
    "llama3_8b": lambda: _plain(transformers.LlamaConfig, rope_theta=5e5),
    "llama4_maverick_e128": lambda: _llama4(interleave_moe_layer_step=2, use_qk_norm=False),
    "llama4_scout_e16": lambda: _llama4(rope_scaling=_SCALING | {"factor": 8.0, "high_freq_factor": 4.0}),
    "mixtral_8x7b": lambda: _plain(transformers.MixtralConfig, num_local_experts=2),
    "qwen3_30b_a3b": lambda: _plain(
        transformers.Qwen3MoeConfig,
        num_experts=128,  # NeMo's importer assumes these three
        num_experts_per_tok=8,
        head_dim=128,
        moe_intermediate_size=16,
        norm_topk_prob=True,
        rope_theta=1e6,
    ),
}


def make(parent, chat):
    for name in MODELS:
        _make(name, Path(parent, name), chat)


def _make(name, folder, chat):
    """Random weights, the norms' too, so that a tensor which is lost or swapped changes the logits."""
    torch.manual_seed(0)
    model = MODELS[name]()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    special = ["<|start|>", "<|eos|>", "<|end|>", "<|finetune_right_pad|>"]
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train([chat], vocab_size=VOCAB, special_tokens=special, show_progress=False)
    pairs.add_tokens([f"<|unused{n}|>" for n in range(VOCAB - pairs.get_vocab_size())])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs._tokenizer, bos_token=special[0], eos_token=special[2], pad_token=special[3]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def _load(folder):
    """As a user would, but no tensor may be missing."""
    if Path(folder, "adapter_config.json").exists():
        import peft

        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
    loader = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, torch_dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    return model


@torch.no_grad()
def score(chat, *folders):
    """For each model: its loss on the answers, and how far its logits are from the first model's."""
    results, first = [], None
    for folder in folders:
        model, tokenizer = _load(folder), transformers.AutoTokenizer.from_pretrained(folder)
        logits, labels = [], []
        for messages in (json.loads(line)["messages"] for line in Path(chat).read_text().splitlines()):
            tokens = tokenizer.apply_chat_template(messages)
            prompt = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True))
            logits.append(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, prompt - 1 : -1])
            labels += tokens[prompt:]
        logits = torch.cat(logits)
        first = logits if first is None else first
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        results.append({"loss": float(loss), "distance": float((logits - first).abs().max())})
    return results


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
