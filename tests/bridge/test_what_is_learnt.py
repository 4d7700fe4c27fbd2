"""Losses, gradients and weights of the real Megatron-Bridge, against transformers and against arithmetic."""

import json

import pytest
import torch
from model_configs import tiny, written
from tiny_runs import STILL, by_transformers, logged, losses, packs_of, train

from pilothouse_pod.data.stream import Stream
from pilothouse_pod.records.data_order import ORDER_FILE, parse
from support.small_model import TOKENS, Loaded, harbour_text, random_model, write_model, write_text

pytestmark = pytest.mark.timeout(900)
thorough = pytest.mark.thorough
SEED = 3
# Five packs, whose answers have from 3 to over 40 tokens.
TALKS = [
    [("Berth? " * 14, "No.")],
    [("Why?", "The tide is low, and the pilot is ashore. " * 3)],
    [("Fog? " * 12, "Yes, all day.")],
    [("Go?", "Wait for the flood, then go slowly. " * 3)],
    [("Wind?", "South.")],
    [("Force?", "Four, and rising.")],
]


def chat(path, talks):
    turns = [
        [{"role": role, "content": text} for role, text in zip(("user", "assistant"), *talk, strict=True)]
        for talk in talks
    ]
    system = {"role": "system", "content": "Hi."}
    path.write_text("".join(json.dumps({"messages": [system, *each]}) + "\n" for each in turns))
    return {"chat": [str(path)], "heldOut": 0}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    write_model(folder / "tokenizer")
    random_model(folder / "llama", tiny("llama", vocab_size=TOKENS, num_hidden_layers=3), folder / "tokenizer")
    return folder


def tuning(work, **more):
    data = (
        chat(work / "chat.jsonl", TALKS)
        if not (work / "chat.jsonl").exists()
        else {"chat": [str(work / "chat.jsonl")], "heldOut": 0}
    )
    return STILL | {"task": "sft", "steps": 5, "seed": SEED, "sequenceLength": 80, "data": data} | more


def batch_of(run, step, packs, size=4):
    (record,) = run.out.glob(f"pods/*/*/files/{ORDER_FILE}")
    return [packs[index] for index in Stream(parse(record.read_bytes())).packs(step, 0, size)]


def assert_steps_match(run, model, steps):
    packs, loss, norm = packs_of(run), losses(run), logged(run, "grad norm")
    assert list(loss) == steps
    for step in steps:
        wanted = by_transformers(model, batch_of(run, step, packs))
        assert (loss[step], norm[step]) == (pytest.approx(wanted[0], rel=0.002), pytest.approx(wanted[1], rel=0.015))


@pytest.mark.parametrize(
    ("gpus", "parallelism"),
    [
        (2, {}),
        pytest.param(2, {"tp": 2, "sequence": False}, marks=thorough),
        pytest.param(3, {"pp": 3}, marks=thorough),
        pytest.param(2, {"cp": 2}, marks=thorough),
    ],
    ids=["dp", "tp", "pp", "cp"],
)
def test_every_answer_token_weighs_the_same_and_every_pack_comes(work, request, gpus, parallelism):
    out = work / request.node.callspec.id
    run = train(out, work / "llama", tuning(work, parallelism=parallelism), gpus=gpus)
    answers = [sum(pack["loss_mask"]) for pack in packs_of(run)]
    assert len(answers) == 5 and max(answers) > 8 * min(answers)
    assert_steps_match(run, work / "llama", [1, 2, 3, 4, 5])


@thorough
def test_plain_sequences_give_the_same_losses_and_gradients_under_context_parallelism(work):
    data = {"raw": [str(write_text(work / "plain.jsonl"))]}
    training = STILL | {"steps": 2, "weights": str(work / "llama"), "data": data}
    whole = train(work / "plain", work / "llama", training)
    split = train(work / "plain-split", work / "llama", training | {"parallelism": {"cp": 2}}, gpus=2)
    assert losses(split) == pytest.approx(losses(whole), rel=0.002)
    assert logged(split, "grad norm") == pytest.approx(logged(whole, "grad norm"), rel=0.015)


@thorough
def test_after_skipped_steps_the_middle_of_a_pipeline_has_the_same_examples_as_its_ends(work):
    checkpoint = {"interval": 100, "async": False, "skipSteps": "1 3"}
    run = train(work / "skip", work / "llama", tuning(work, parallelism={"pp": 3}, checkpoint=checkpoint), gpus=3)
    assert_steps_match(run, work / "llama", [2, 4, 5])


@thorough
def test_the_balancing_loss_of_experts_weighs_in_a_fine_tune_what_it_does_by_sequence(work):
    config = tiny("qwen3_moe", vocab_size=TOKENS, norm_topk_prob=True, router_aux_loss_coef=30.0)
    model = random_model(work / "balanced", config, work / "tokenizer")
    same = tuning(work, steps=1, data=chat(work / "same.jsonl", [TALKS[2]] * 4))
    by_sequence = train(work / "by-sequence", model, same, "model.calculate_per_token_loss=false")
    wanted = logged(by_sequence, "grad norm")[1]
    assert wanted > 2 * by_transformers(model, packs_of(by_sequence))[1]  # so the balancing loss is most of it
    assert logged(train(work / "by-token", model, same), "grad norm")[1] == pytest.approx(wanted, rel=0.02)
    split = train(work / "split", model, same | {"parallelism": {"cp": 2}}, gpus=2)
    assert logged(split, "grad norm")[1] == pytest.approx(wanted, rel=0.05)


@thorough
def test_a_prediction_layer_learns_the_answers_and_not_the_prompts(work):
    config = written(work / "mtp", tiny("deepseek_v3", vocab_size=TOKENS, num_nextn_predict_layers=1))
    data = {"raw": [str(write_text(work / "mtp.jsonl"))], "tokenizer": str(work / "tokenizer")}
    base = train(work / "mtp-base", config, STILL | {"steps": 1, "data": data})
    draw = torch.Generator().manual_seed(0)
    prompts = [" ".join(map(str, torch.randint(10, (20,), generator=draw).tolist())) for _ in range(200)]
    data = chat(work / "noise.jsonl", [[(prompt, "The berth is clear, so come in.")] for prompt in prompts])
    training = {"task": "sft", "steps": 40, "learningRate": 0.01, "sequenceLength": 96}
    training |= {"data": data | {"tokenizer": str(work / "tokenizer")}}
    training["checkpoint"] = {"interval": 100, "async": False, "pretrained": str(base.out / "checkpoints")}
    assert (
        logged(train(work / "mtp-tuned", config, training), "mtp_1 loss")[40] < 0.2
    )  # the prompts would keep it over 0.6


@thorough
@pytest.mark.parametrize(
    ("given", "overrides", "decay"),
    [({}, [], 0.033), ({"weightDecay": 0.5}, [], 0.5), ({"weightDecay": 0.1}, ["optimizer.weight_decay=0.3"], 0.3)],
)
def test_the_embedding_of_a_token_that_never_comes_shrinks_by_the_weight_decay(work, given, overrides, decay):
    training = {"steps": 10, "learningRate": 0.1, "schedule": "constant", "warmupSteps": 0, "export": {"enabled": True}}
    training |= {"weights": str(work / "llama"), "data": {"raw": [str(write_text(work / "decay.jsonl"))]}} | given
    run = train(work / f"decay-{decay}", work / "llama", training, *overrides)
    before, after = (
        Loaded(each).model.get_input_embeddings().weight[5:15] for each in (work / "llama", run.out / "export")
    )
    assert (after.norm() / before.norm()).item() == pytest.approx((1 - 0.1 * decay) ** 10, rel=0.004)


@thorough
def test_a_config_and_raw_text_and_then_chat_give_a_model_that_answers_and_stops(work):
    """As with Qwen's, the tokenizer ends turns with its eos_token, and pads with the token that ends documents."""
    tokenizer = write_model(work / "qwen-like")
    for name in ("config.json", "model.safetensors"):
        (tokenizer / name).unlink()
    settings = json.loads((tokenizer / "tokenizer_config.json").read_text())
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "<|endoftext|>"}))
    config = written(work / "new", tiny("qwen3", vocab_size=TOKENS, bos_token_id=77, eos_token_id=78))
    common = {"steps": 80, "learningRate": 0.01, "export": {"enabled": True}}
    data = {"raw": [str(write_text(work / "text.jsonl", range(2000)))], "tokenizer": str(tokenizer)}
    base = Loaded(train(work / "base", config, common | {"data": data}).out / "export")
    (sentence,) = harbour_text([3001])
    assert base.continues(sentence.removesuffix(" clear.")) == "clear.<|endoftext|>"

    data = chat(work / "berths.jsonl", [[(f"Is berth {n} clear?", "Yes, it is clear.")] for n in range(100)])
    tuned = Loaded(train(work / "chat", work / "base/export", common | {"task": "sft", "data": data}).out / "export")
    question = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Is berth 417 clear?"}]
    prompt = tuned.tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    assert tuned.continues(prompt) == "Yes, it is clear.<|im_end|>"
    assert (tuned.model.config.eos_token_id, tuned.model.config.bos_token_id) == ([2, 0], 1)
