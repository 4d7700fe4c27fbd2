"""Prints, as JSON, TRL's DPO loss and the norm of its gradient, and saves that gradient. It computes in fp32.

Its one argument is JSON with `policy` and `reference`, which are Hugging Face folders, `pairs`, `beta` and `out`.
"""

import json
import sys

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer


def main(policy, reference, pairs, beta, out, adapter=False):
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(reference)
    base = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    frozen = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(base, policy, is_trainable=True)
    else:
        model = AutoModelForCausalLM.from_pretrained(policy, dtype=torch.float32)

    def as_text(pair):
        """TRL would also score the line break that the template writes after the end of the answer."""
        question = [{"role": "user", "content": pair["prompt"]}]
        return pair | {"prompt": tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)}

    settings = DPOConfig(
        out, beta=beta, per_device_train_batch_size=len(pairs), use_cpu=True, bf16=False, report_to=[],
        gradient_checkpointing=False, router_aux_loss_coef=0.0,
    )  # fmt: skip
    data = Dataset.from_list(list(map(as_text, pairs)))
    trainer = DPOTrainer(model, frozen, settings, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    loss.backward()
    gradients = {name: each.grad for name, each in trainer.model.named_parameters() if each.grad is not None}
    torch.save(gradients, f"{out}/gradients.pt")
    print(json.dumps([loss.item(), torch.cat([each.flatten() for each in gradients.values()]).norm().item()]))


if __name__ == "__main__":
    import datasets.arrow_dataset

    datasets.arrow_dataset.generate_fingerprint = lambda _: "0"  # pyarrow 27 has a type that it cannot pickle
    main(**json.loads(sys.argv[1]))
