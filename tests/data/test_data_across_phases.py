"""What the phases of a programme and its branches prepare, hold out and read, told by the documents."""

import json
import shutil
from dataclasses import replace

import pytest
from data_samples import TOKENIZER, run_of, sentences, turns, write

from pilothouse.clients.storage import open_storage
from pilothouse.data_review.pod_paths import PodPaths
from pilothouse_pod.data import lineage, run_order
from pilothouse_pod.data.raw import draw_of
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.records import data_order, jsonform
from pilothouse_pod.records.checkpoint_files import METADATA, TRACKER
from pilothouse_pod.spec.run import Artifacts, Checkpoint, Origin, Phase, Validation
from support.commands import cli

pytestmark = pytest.mark.slow
WEB, CODE, END = sentences(150), sentences(60, seed=1), "<|endoftext|>"
HELD = {text for text in (*WEB, *CODE) if draw_of(text) < 0.1 * 2**64}
STREAM = {"order": "stream", "engine": "bridge", "held_out": 0.1, "validation": Validation(interval=5, batches=1)}


class Programme:
    """Each phase follows the one before. It is prepared by the data stage, and trained by reading its stream."""

    def __init__(self, stage, folder, tokenizer):
        self._stage, self.folder, self._tokenizer = stage, folder, tokenizer
        self.web, self.code = write(folder / "web.jsonl", WEB), write(folder / "code.jsonl", CODE)
        self.chat = write(folder / "chat.jsonl", [{"messages": turns(f"Berth {n}?", "Free.")} for n in range(30)])
        self.runs, self.results = {}, {}

    def prepare(self, name, inherit="schedule", tokenizers=(), later=(), **settings):
        parent, own = next(reversed(self.runs), ""), self.folder / "phases" / name
        own.mkdir(parents=True)
        link = {"pretrained" if inherit == "weights" else "load_from": str(own.with_name(parent or "-") / "saves")}
        settings = STREAM | settings
        settings |= {
            "name": f"mine-{name}",
            "phase": Phase(name=name, parent=parent, names=(*self.runs, name, *later), tokenizers=tokenizers),
            "artifacts": Artifacts(folder=str(own)),
            "checkpoint": Checkpoint(folder=str(own / "saves"), **link | {"inherit": inherit} if parent else {}),
            "asked": ("checkpoint.loadFrom",) if parent and inherit != "weights" else (),
        }
        self.runs[name] = run_of(self.folder / "prepared", **settings)
        self.results[name] = self._stage(into=self.folder / "prepared", **settings)
        return self.results[name]

    def train(self, name, steps):
        """The text that its steps read."""
        run, parent = self.runs[name], self.runs[name].phase.parent
        saved = data_order.read(self.checkpoint(parent)) if parent else None
        step = saved.step if saved and run.checkpoint.inherit != "weights" else 0
        stream = self.stream = Stream(run_order.orders(run, self.results[name].made, saved, step).training)
        record = replace(stream.order, step=step + steps, positions=stream.positions(step + steps))
        saves = self.folder / "phases" / name / "saves"
        write(saves / f"iter_{record.step:07}" / data_order.ORDER_FILE, jsonform.dump(record))
        write(saves / f"iter_{record.step:07}" / METADATA, b"")
        write(saves / TRACKER, str(record.step).encode())
        if run.data.chat:
            return [stream.packs(n, 0, 2) for n in range(step + 1, record.step + 1)]
        return [token for n in range(step, record.step) for token in stream.sequences(n + 1, 0, 2)[:, :-1].flat]

    def checkpoint(self, name):
        return max(self.folder.glob(f"phases/{name}/saves/iter_*"))

    def documents(self, tokens):
        return self._tokenizer.decode(tokens).split(END)[:-1]


@pytest.fixture
def programme(stage, tmp_path, tokenizer):
    return Programme(stage, tmp_path, tokenizer)


def stored(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.bin")}


def copy_of_tokenizer(folder, change, name="tokenizer.json"):
    shutil.copytree(TOKENIZER, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    content = json.loads((folder / name).read_text())
    change(content)
    (folder / name).write_text(json.dumps(content))
    return str(folder)


def add_token(content):
    content["added_tokens_decoder"]["49152"] = content["added_tokens_decoder"]["0"] | {"content": "<|think|>"}


def swap_tokens(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def test_a_source_goes_on_where_it_was_after_any_kind_of_phase(programme):
    web, code, chat = {"raw": [programme.web]}, {"raw": [programme.code]}, {"chat": [programme.chat], "task": "sft"}
    phases = {"main": web, "same": web | {"inherit": "weights"}, "other": code, "back": web | {"inherit": "weights"}}
    phases |= {"chat": chat | {"inherit": "weights", "sequence_length": 64}}
    phases |= {"last": web | {"inherit": "weights", "sequence_length": 48}}
    for name, settings in phases.items():
        assert programme.prepare(name, **settings).code == 0
    whole = programme.train("main", 120)
    shutil.rmtree(programme.checkpoint("main"))
    read = {name: programme.train(name, 60 if name == "last" else 7) for name in phases}
    of_web = read["main"] + read["same"] + read["back"] + read["last"]
    assert of_web == whole[: len(of_web)] and len(programme.documents(of_web)) > len(WEB)
    first_epoch = programme.documents(of_web)[: len(set(WEB) - HELD)]
    assert sorted(first_epoch) == sorted(set(WEB) - HELD)


@pytest.mark.parametrize("share", [0, pytest.param(0.3, marks=pytest.mark.thorough)])
def test_later_phases_keep_what_is_held_out_and_tokenise_only_what_is_new(programme, share):
    best = write(programme.folder / "best.jsonl", WEB[::2])
    programme.prepare("main", raw=[3, programme.web, 1, programme.code])
    before = stored(programme.folder)
    programme.prepare("anneal", raw=[best], held_out=share)
    with_best = stored(programme.folder)
    programme.prepare("long", "weights", raw=[1, best, 1, programme.web], held_out=share)
    assert stored(programme.folder) == with_best and before.items() < with_best.items()
    read = [programme.train(name, steps) for name, steps in (("main", 3), ("anneal", 60), ("long", 200))]
    assert set(programme.documents(read[1])) == set(WEB[::2]) - HELD
    assert not set(programme.documents(read[2])) & HELD and HELD & set(WEB[::2])
    assert all(each["used_by"] for each in cli("prepared", programme.folder, "--json").json)


def test_a_later_phases_data_does_not_depend_on_how_far_its_parent_is(programme, stage):
    chat = {"chat": [programme.chat], "task": "sft", "sequence_length": 64}
    programme.prepare("first", **chat)
    early = programme.prepare("second", **chat | {"sequence_length": 128})
    programme.train("first", 2)
    del programme.runs["second"]
    shutil.rmtree(programme.folder / "phases/second")
    assert programme.prepare("second", **chat | {"sequence_length": 128}).made == early.made


def test_a_phase_does_not_train_on_what_a_parent_that_was_prepared_again_holds_out(programme):
    programme.prepare("main", raw=[programme.web], held_out=0.01)
    stale = programme.prepare("anneal", raw=[programme.web]).made
    programme.runs.clear()
    shutil.rmtree(programme.folder / "phases")
    programme.prepare("main", raw=[programme.web])
    programme.train("main", 1)
    saved = data_order.read(programme.checkpoint("main"))
    assert lineage.exposed(stale, saved)
    assert not lineage.exposed(programme.prepare("anneal", raw=[programme.web]).made, saved)


@pytest.mark.thorough
def test_added_special_tokens_leave_the_earlier_text_as_it_was_tokenised(programme, stage):
    added = copy_of_tokenizer(programme.folder / "added", add_token, "tokenizer_config.json")
    thoughts = write(programme.folder / "thoughts.jsonl", [f"<|think|>{text}" for text in CODE])
    programme.prepare("main", raw=[programme.web])
    programme.prepare("mid", raw=[programme.web, thoughts], tokenizer=added)
    before = stored(programme.folder)
    programme.prepare("last", raw=[1, programme.web, 9, thoughts], tokenizer=added)
    assert len(before) == 2 and stored(programme.folder) == before
    assert 49152 in [programme.train(name, 5) for name in programme.runs][-1]
    unrelated = stage(raw=[programme.web], tokenizer=added, into=programme.folder / "prepared", **STREAM)
    assert list(unrelated.folder.glob("*.bin"))


@pytest.mark.thorough
def test_another_vocabulary_is_refused_by_the_first_phase_and_by_its_own(programme):
    other = copy_of_tokenizer(programme.folder / "other", swap_tokens)
    first = programme.prepare("main", raw=[programme.web], later=("chat",), tokenizers=("", other))
    assert first.code == 42 and "of the phase chat, has another vocabulary" in first.err
    programme.runs.clear()
    assert programme.prepare("again", raw=[programme.web]).code == 0
    own = programme.prepare("chat", "weights", chat=[programme.chat], task="sft", tokenizer=other)
    assert own.code == 42 and "has another vocabulary" in own.err


@pytest.mark.parametrize("inherit", ["schedule", "weights"])
def test_a_branch_reads_its_parents_tokens_where_they_are_and_keeps_them(programme, stage, tmp_path_factory, inherit):
    programme.prepare("main", raw=[programme.web])
    programme.train("main", 20)
    own, start = tmp_path_factory.mktemp("branch"), str(programme.checkpoint("main"))
    settings = STREAM | {"raw": [1, programme.web, 1, programme.code], "held_out": 0, "name": "trial"}
    if inherit == "weights":
        settings |= {"checkpoint": Checkpoint(pretrained=start, inherit=inherit), "steps": 10}
    else:
        settings |= {"checkpoint": Checkpoint(load_from=start, branch=True), "asked": ("checkpoint.loadFrom",)}
        settings |= {"steps": 30, "origin": Origin(step=20)}
    result = stage(into=own, artifacts=Artifacts(folder=str(own)), **settings)
    assert (len(stored(own)), result.made.held_out.share) == (1, 0.1)
    for n in (0, 1):
        assert f"the run makes {10 * 32 / result.made.tokens_of(n):.3g} epochs" in result.out
    shutil.rmtree(programme.folder / "phases")
    assert [each["used_by"] for each in cli("prepared", programme.folder, "--json").json] == [["trial"]]


def test_epochs_count_from_the_branch_and_in_all(programme):
    programme.prepare("main", raw=[programme.web])
    made = programme.prepare("anneal", raw=[1, programme.web, 1, programme.code]).made
    for name, steps in (("main", 40), ("anneal", 10)):
        programme.train(name, steps)
    run, (web, code) = replace(programme.runs["anneal"], steps=50, origin=Origin(step=40)), map(made.tokens_of, (0, 1))
    assert list(run_order.epochs(run, programme.stream, 44).values()) == [
        pytest.approx((320 / web, (320 + 40 * 64) / web)),
        pytest.approx((320 / code, 320 / code)),
    ]


def test_a_copy_of_a_programme_is_read_in_its_own_prepared_folder(tmp_path):
    write(tmp_path / "prepared/data/part.bin", b"tokens")
    (tmp_path / "phases/long").mkdir(parents=True)
    run = run_of(
        "/gone/prepared", phase=Phase(name="long", folder="/gone"), artifacts=Artifacts(folder="/gone/phases/long")
    )
    assert PodPaths(run, open_storage(tmp_path / "phases/long")).read("/gone/prepared/data/part.bin") == b"tokens"
