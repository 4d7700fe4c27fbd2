"""What a checkpoint's records and its model card say of where it came from."""

import json
import shutil
from dataclasses import replace

import pytest
import yaml
from markdown_it import MarkdownIt

from pilothouse_pod.checkpoints import lineage
from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.export_record import RECORD, ExportRecord
from pilothouse_pod.records.lineage import AVERAGE, DataSource, Lineage
from pilothouse_pod.spec.run import Data, Finetune, Model, Span
from pilothouse_pod.stages.model_card import model_card
from support.checkpoint_folders import Trained

MODEL = Model(name="m", family="llama", layers=1, hidden=8, ffn=8, heads=1, vocab=8, total_params=1, active_params=1)


class Named(Trained):
    """Unless told otherwise, a step has 100 tokens."""

    def __init__(self, root, name, changes=None, **wanted):
        super().__init__(root / name, **{"keep": -1} | wanted)
        self.run = replace(self.run, model=MODEL)
        self.change(**{"name": name, "global_batch_size": 1, "sequence_length": 100} | (changes or {}))

    def change(self, **changes):
        self.run = replace(self.run, **changes)
        self.begin()
        return self

    def at(self, step):
        return lineage.of_checkpoint(self.run, self.store.at(step).path)


def counts(found):
    return [(each.run or each.location, each.step, each.tokens) for each in (found, *found.parents)]


def card_of(found, **fields):
    return model_card(ExportRecord(**found.fields_of(Lineage), **fields), adapter="base" in fields)


def front_matter(card):
    return yaml.safe_load(card.split("---\n")[1])


def test_tokens_and_data_follow_each_change_and_leave_out_skipped_steps(tmp_path):
    run = Named(tmp_path, "a", {"data": Data(raw=("0.75", "/web", "0.25", "/code"))}).save(10, 20)
    run.change(global_batch_size=3, data=Data(raw=("/best",))).save(30)
    run.begin(skip_steps=(Span(15, 16), Span(33, 34)))
    run.save(40).begin()
    assert [run.at(step).tokens for step in (10, 20, 30, 40)] == [1000, 2000, 5000, 7400]
    assert run.at(20).data == (DataSource(name="/web", weight=0.75), DataSource(name="/code", weight=0.25))
    assert (run.at(30).data, run.at(30).settings["globalBatchSize"]) == ((DataSource(name="/best"),), "3")
    assert [period.after_step for period in run.at(40).periods] == [0, 20, 30]


def test_steps_that_were_rolled_back_count_as_they_were_trained_again(tmp_path):
    run = Named(tmp_path, "a").save(10, 20).change(global_batch_size=5).save(30)
    run.run = replace(run.run, global_batch_size=2)
    run.begin(step=10)
    assert run.save(30).at(30).tokens == 1000 + 20 * 200


@pytest.mark.parametrize("fate", ["deleted", "trains on", "goes back"])
def test_parents_stay_as_they_were_when_the_run_began(tmp_path, fate):
    main = Named(tmp_path, "main", {"finetune": Finetune(source="org/base")}).save(10, 20)
    anneal = Named(tmp_path, "anneal", {"global_batch_size": 2}, load_from=str(main.folder), step=10).save(15)
    chat = Named(tmp_path, "chat", {"task": "sft"}, pretrained=str(anneal.folder)).save(3)
    if fate == "deleted":
        shutil.rmtree(main.folder)
        shutil.rmtree(anneal.folder)
    elif fate == "trains on":
        anneal.change(global_batch_size=7, learning_rate=0.5).save(50)
    else:
        main.run = replace(main.run, global_batch_size=9)
        main.begin(step=10)
    found = chat.change(learning_rate=0.1).save(4).at(4)
    assert counts(found) == [("chat", 4, 400), ("anneal", 15, 1000), ("main", 10, 1000), ("org/base", 0, 0)]
    assert [each.total_tokens for each in (found, *found.parents)] == [2400, 2000, 1000, 0]
    assert [each.inherited for each in (found, *found.parents)] == ["weights", "schedule", "weights", ""]
    assert (found.task, found.parents[0].task, found.made_from) == ("sft", "pretrain", (found.parents[0].key,))
    assert front_matter(card_of(found))["base_model"] == ["org/base"]


@pytest.mark.parametrize("way", ["load_from", "pretrained"])
def test_a_parent_that_saves_just_before_it_is_loaded_is_recorded_at_that_step(tmp_path, way):
    main = Named(tmp_path, "main").save(10)
    child = Named(tmp_path, "child", **{way: str(main.folder)})
    child.tell(JournalEntry("parent", text=str(main.save(20).store.at(20).path)))
    assert counts(child.save(25).at(25)) == [("child", 25, 500 if way == "load_from" else 2500), ("main", 20, 2000)]


def test_an_average_counts_what_its_checkpoints_share_once_and_an_import_of_it_goes_on(tmp_path):
    main = Named(tmp_path, "main").save(10, 20)
    left, right = (Named(tmp_path, name, load_from=f"{main.folder}/iter_0000010").save(12) for name in "lr")
    mean = Lineage(kind=AVERAGE, id="mean", run="l", counted="recorded")
    mean = mean.with_parents([left.at(12), right.at(12), main.at(20)]).at(20)
    (tmp_path / RECORD).write_bytes(jsonform.dump(ExportRecord(**mean.fields_of(Lineage))))
    found = Named(tmp_path, "child", {"finetune": Finetune(source=str(tmp_path))}).save(1).at(1)
    assert (mean.total_tokens, found.total_tokens) == (2400, 2500)
    keys = [each.key for each in (found, *found.parents)]
    assert len(keys) == len(set(keys)) == 6
    assert all(keys.index(key) > n for n, each in enumerate((found, *found.parents)) for key in each.made_from)


def test_what_an_earlier_release_or_another_trainer_left_is_not_passed_off_as_recorded(tmp_path):
    old = Named(tmp_path, "old", {"data": Data(raw=("/web",))}).save(10)
    (old.folder / ".pilothouse/lineage.json").unlink()
    found = old.change(global_batch_size=2).save(20).at(20)
    assert (found.counted, found.tokens, found.periods[0].data[0].name) == ("estimated", 3000, "/web")
    assert "about 3,000 tokens" in card_of(found)
    shutil.rmtree(old.folder / ".pilothouse")
    found = Named(tmp_path, "new", load_from=str(old.folder)).save(25).at(25)
    assert counts(found) == [("new", 25, 500), (f"{old.folder}/iter_0000020", 20, 0)]
    assert (found.parents[0].kind, found.parents[0].counted) == ("checkpoint", "")


def test_data_is_named_as_a_person_would_find_it(tmp_path):
    data = Data(raw=("/text/web", "/prepared/hub/org/set/en"), hub=("org/set/en",))
    changes = {"data": data, "finetune": Finetune(folder="/prepared"), "buckets": {"/text": "gs://b/t"}}
    found = Named(tmp_path, "a", changes | {"embedded": False}).save(1).at(1)
    assert [each.name for each in found.data] == ["gs://b/t/web", "hf://datasets/org/set/en"]
    assert front_matter(card_of(found))["datasets"] == ["org/set"]


def test_no_secret_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "from-a-secret")
    changes = {"arguments": ("logger.wandb_key=a1b2c3d4e5f6", "note=from-a-secret"), "secret_env": ("MINE",)}
    run = Named(tmp_path, "a", changes | {"data": Data(raw=("/text/from-a-secret",))}).save(1)
    for text in ((run.folder / ".pilothouse/lineage.json").read_text(), card_of(run.at(1))):
        assert "logger.wandb_key" in text and "a1b2c3" not in text and "from-a-secret" not in text


@pytest.mark.parametrize("text", ["/a\n---\nlicense: mit\n# b", "/`<img src=x>`` [a](b) *c*`", '/é "x": \u2028|'])
def test_the_users_text_stays_text_in_the_card(tmp_path, text):
    changes = {"data": Data(raw=(text,), tokenizer=text), "arguments": (text,), "finetune": Finetune(source=text)}
    found = Named(tmp_path, "a", changes).save(1).at(1)
    assert found.data[0].name == text
    card = card_of(found, base=text)
    assert front_matter(card) == {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["pilothouse"]}
    blocks = MarkdownIt().parse(card.split("---\n", 2)[2])
    inline = [child for block in blocks for child in block.children or ()]
    assert {each.type for each in inline} == {"text", "code_inline"}
    assert sum(each.type == "heading_open" for each in blocks) == 5
    assert sum(text[:2] in each.content for each in inline if each.type == "code_inline") >= 4


def test_a_record_that_cannot_be_read_does_not_keep_a_run_from_beginning(tmp_path):
    (tmp_path / RECORD).write_text(json.dumps({"parents": 7}))
    found = Named(tmp_path, "a", {"finetune": Finetune(source=str(tmp_path))}).save(1).at(1)
    assert counts(found) == [("a", 1, 100), (str(tmp_path), 0, 0)]
