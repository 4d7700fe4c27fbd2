"""`run_export` around a real child process, whose program each test writes."""

import dataclasses
import errno
import functools
import json
import shutil
from pathlib import Path

import pytest

from pilothouse_pod.checkpoints.adapter_base import OtherBaseError
from pilothouse_pod.engines import hf_losses
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.records.export_record import UNEXPRESSED
from pilothouse_pod.records.proof import Proof, write_proof
from pilothouse_pod.spec.run import Data, Export, Phase
from pilothouse_pod.stages.export import RECORD, run_export
from pilothouse_pod.stages.preparation import run_program
from support.checkpoint_folders import Trained, contents
from support.commands import chart

WRITES = "(out / 'model.safetensors').write_text(step); (out / 'config.json').write_text('{}')"


@functools.cache
def smoke():
    return chart(recipe="smoke").run


class Rig:
    def __init__(self, root):
        self.root, self.folder = root, root / "the model"
        self.trained = Trained(root / "checkpoints", keep=5)
        self.trained.begin()

    def export(self, program=WRITES, changes=None, **wanted):
        script = self.root / "engines/smoke/stages.py"
        script.parent.mkdir(parents=True, exist_ok=True)
        step = "[word for word in sys.argv if word.startswith('--checkpoint')][0][-2:]"
        script.write_text(f"import os, pathlib, sys\nout, step = pathlib.Path(sys.argv[2]), {step}\n{program}\n")
        export = Export(folder=str(self.folder), **wanted)
        run = dataclasses.replace(smoke(), checkpoint=self.trained.run.checkpoint, export=export)
        run = dataclasses.replace(run, **changes or {})
        return run_export(run, (), PodFacts(runtime=str(self.root)))

    def step(self, suffix=""):
        return int(Path(f"{self.folder}{suffix}/model.safetensors").read_text())


@pytest.fixture(params=["renames folders", "a flat bucket"])
def rig(request, tmp_path, monkeypatch):
    rename = Path.rename

    def files_only(path, target):
        if path.is_dir():
            raise OSError(errno.EMFILE, "Too many open files")  # as gcsfuse answers
        return rename(path, target)

    made = Rig(tmp_path)
    made.trained.save(10, 20)
    if request.param == "a flat bucket":
        monkeypatch.setattr(Path, "rename", files_only)
    return made


def test_the_run_does_not_prune_the_checkpoint_while_it_is_exported(rig, monkeypatch):
    def train_on_meanwhile(*arguments):
        rig.trained.save(*range(30, 90, 10))
        return run_program(*arguments)

    monkeypatch.setattr("pilothouse_pod.stages.export.run_program", train_on_meanwhile)
    assert rig.export(step=10) == 0
    assert (rig.trained.steps[:2], rig.trained.save(90).steps[0]) == ([10, 40], 50)


def test_it_takes_the_newest_complete_checkpoint_or_the_one_asked_for(rig):
    rig.trained.save(30, files=2)
    assert (rig.export(), rig.step()) == (0, 20)
    assert (rig.export(step=10), rig.step()) == (0, 10)
    assert rig.export(step=30) == 42


@pytest.mark.parametrize("program", [f"{WRITES}; os.kill(os.getpid(), 9)", "pass"], ids=["killed", "writes nothing"])
def test_a_failure_leaves_no_model_or_the_earlier_one(rig, program):
    assert rig.export(program) != 0
    assert not rig.folder.exists()
    assert rig.export() == 0
    before = contents(rig.folder)
    rig.trained.save(30)
    assert rig.export(program) != 0
    assert contents(rig.folder) == before


def test_it_is_done_once_and_a_later_one_keeps_the_earlier(rig):
    assert (rig.export(), rig.export("sys.exit(9)")) == (0, 0)
    rig.trained.save(30)
    assert (rig.export(), rig.step(), rig.step("-step-20")) == (0, 30, 20)
    assert sorted(path.name for path in rig.root.glob("the model*")) == ["the model", "the model-step-20"]


@pytest.mark.parametrize("moves", range(3))
def test_a_move_that_is_cut_short_does_not_load_and_is_redone(rig, monkeypatch, moves):
    rename, left = Path.rename, iter(range(moves))

    def dies(path, target):
        if path.is_file() and next(left, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dies)
        try:
            rig.export()
        except KeyboardInterrupt:
            assert not (rig.folder / "config.json").exists()
    assert (rig.export(), rig.step()) == (0, 20)
    assert set(contents(rig.folder)) == {RECORD, "README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("2")], ids=["gone", "cut"])
def test_one_that_has_lost_weights_is_done_again(rig, harm):
    assert rig.export() == 0
    harm(rig.folder / "model.safetensors")
    assert (rig.export(), rig.step()) == (0, 20)


def test_one_with_another_tokenizer_is_done_again(rig):
    assert rig.export() == 0
    (pieces := rig.root / "pieces.model").write_text("pieces")
    assert rig.export(changes={"data": Data(tokenizer=str(pieces))}) == 0
    assert (rig.folder / "tokenizer.model").read_text() == "pieces"


def test_one_that_lacks_a_shard_of_its_index_is_not_published(rig):
    index = json.dumps({"weight_map": {"a": "model.safetensors", "b": "other.safetensors"}})
    assert rig.export(f"{WRITES}; (out / 'model.safetensors.index.json').write_text('{index}')") != 0
    assert not rig.folder.exists()


def test_an_earlier_step_stands_in_for_a_damaged_or_missing_last_one_only_if_asked(rig):
    assert rig.export(changes={"steps": 30}) == 42
    rig.trained.save(30)
    (rig.trained.folder / "iter_0000030/__1_0.distcp").write_bytes(b"0")
    assert (rig.export(), rig.folder.exists()) == (42, False)
    assert (rig.export(step=20), rig.step()) == (0, 20)


@pytest.mark.parametrize("merge", [None, False])
def test_an_adapter_keeps_to_the_step_of_its_base_and_is_merged_unless_told_not_to(rig, merge, capsys):
    base = Trained(rig.root / "base", keep=5)
    base.begin()
    base.save(10)
    adapter = Trained(rig.root / "adapter", pretrained=str(base.folder))
    adapter.run = dataclasses.replace(adapter.run, task="lora")
    adapter.begin()
    adapter.save(20)
    base.save(40)
    adapter.begin()
    changes = {
        "task": "lora",
        "checkpoint": adapter.run.checkpoint,
        "asked": () if merge is None else ("export.merge",),
    }
    assert rig.export(f"{WRITES}; (out / 'argv').write_text(' '.join(sys.argv))", changes) == 0
    record, argv = json.loads((rig.folder / RECORD).read_text()), (rig.folder / "argv").read_text()
    assert (record["base"], record["merged"]) == (f"{base.folder}/iter_0000010", merge is None)
    assert (f"--source={record['base']}" in argv, "--adapter" in argv) == (True, merge is False)
    shutil.rmtree(base.folder / "iter_0000010")
    assert rig.export(changes=changes) == 42
    with pytest.raises(OtherBaseError):
        adapter.begin()


def test_an_adapter_whose_base_was_never_recorded_is_refused_once_that_has_moved_on(rig):
    adapter = Trained(rig.root / "adapter")
    adapter.begin()
    adapter.save(20)
    changes = {
        "task": "lora",
        "checkpoint": dataclasses.replace(adapter.run.checkpoint, pretrained=str(rig.trained.folder)),
    }
    assert rig.export(changes=changes) == 0
    rig.trained.save(30)
    assert rig.export(changes=changes) == 42


def test_a_folder_of_the_users_is_refused_and_untouched(rig, capsys):
    rig.folder.mkdir()
    (rig.folder / "notes.txt").write_text("mine")
    assert rig.export() == 42
    assert contents(rig.folder) == {"notes.txt": b"mine"}
    assert "choose another training.export.folder" in "".join(capsys.readouterr())


def test_an_export_of_format_1_is_known_and_kept(rig):
    shutil.copytree(Path(__file__).with_name("export_format_1"), rig.folder)
    (rig.folder / "model.safetensors").write_text("12")
    assert (rig.export(), rig.step(), rig.step("-step-12")) == (0, 20, 12)
    assert json.loads((rig.folder / RECORD).read_text())["step"] == 20


TRAINERS = [[1.0, 3.0, 5.0, 7.0]]
SCRAMBLED = [[7.0, 5.0, 3.0, 1.0]]  # with the same mean
NOTES = f"{WRITES}; (out / '{UNEXPRESSED}').write_text('model.rotary_interleaved=True')"


def answers(**scores):
    return f"open(sys.argv[2], 'w').write({json.dumps(scores)!r})"


@pytest.fixture
def scoring(tmp_path, monkeypatch):
    """Step 20 is exported, and step 30 has a proof. Call it with the program that stands in for transformers."""
    rig = Rig(tmp_path)
    rig.trained.save(20)
    assert rig.export() == 0
    rig.trained.save(30)
    write_proof(rig.trained.folder / "iter_0000030", Proof(tokens=((11, 22, 33, 44, 55),), losses=TRAINERS))
    monkeypatch.setattr(hf_losses.__spec__, "name", "scorer")
    monkeypatch.chdir(tmp_path)

    def with_scorer(program):
        (tmp_path / "scorer.py").write_text(f"import os, sys\n{program}\n")
        return rig

    return with_scorer


@pytest.mark.parametrize(
    ("scorer", "converter", "recorded"),
    [
        (answers(losses=[[1.0, 3.0, 5.0, 7.04]]), WRITES, (4.0, 4.01, "same")),
        (answers(losses=[[1.0, 3.0, 5.0, 8.0]]), WRITES, (4.0, 4.25, "doubtful")),
        (answers(losses=SCRAMBLED), NOTES, (4.0, 4.0, "doubtful")),
        (answers(missing=["lm_head.weight"]), NOTES, (None, None, "")),
        (answers(failure="it has no class OwnLM"), WRITES, (None, None, "")),
        ("raise MemoryError", WRITES, (None, None, "")),
        ("os.kill(os.getpid(), 9)", WRITES, (None, None, "")),
    ],
)
def test_without_clear_evidence_against_it_an_export_is_published(scoring, capfd, scorer, converter, recorded):
    rig = scoring(scorer)
    capfd.readouterr()
    assert (rig.export(converter), rig.step()) == (0, 30)
    record, said = json.loads((rig.folder / RECORD).read_text()), "".join(capfd.readouterr())
    assert (record["trainer_loss"], record["export_loss"], record["agreement"]) == pytest.approx(recorded)
    assert set(contents(rig.folder)) == {RECORD, "README.md", "config.json", "model.safetensors"}
    assert (said.count("warning: the export"), "Traceback" in said) == (1 + (recorded[2] != "same"), False)


@pytest.mark.parametrize(
    "scorer", [answers(losses=SCRAMBLED), answers(losses=[[float("nan")] * 4]), answers(missing=["lm_head.weight"])]
)
def test_one_that_differs_is_not_published_unless_the_check_is_off(scoring, scorer):
    rig = scoring(scorer)
    before = contents(rig.folder)
    assert rig.export() == 42
    assert (contents(rig.folder), list(rig.root.glob("the model*"))) == (before, [rig.folder])
    assert (rig.export(changes={"check_export": False}), rig.step()) == (0, 30)


def test_one_whose_check_is_interrupted_is_not_published(scoring):
    rig = scoring("os.kill(os.getpid(), 15)")
    with pytest.raises(SystemExit) as stop:
        rig.export()
    assert (stop.value.code, rig.step()) == (143, 20)


def follower_of(rig, **start):
    child = Trained(rig.root / "later", **start)
    child.run = dataclasses.replace(child.run, phase=Phase(name="b", names=("a", "b")))
    child.begin()
    return child.save(30)


@pytest.mark.parametrize(("names", "now", "step"), [("a", "ab", 30), ("a", "", 20), ("ab", "a", 20)])
def test_the_export_of_a_later_phase_stays_only_while_the_programme_has_that_phase(rig, names, now, step):
    child = follower_of(rig, load_from=str(rig.trained.folder))
    assert rig.export(changes={"checkpoint": child.run.checkpoint, "phase": child.run.phase}) == 0
    assert rig.export(changes={"phase": Phase(name="a", names=tuple(names), names_now=tuple(now))}) == 0
    assert (rig.step(), step == 30 or rig.step("-b-step-30") == 30) == (step, True)


@pytest.mark.parametrize("key", ["load_from", "pretrained"])
def test_step_0_is_refused_where_it_is_not_what_the_run_began_with(rig, key, capsys):
    child = follower_of(rig, **{key: str(rig.trained.folder)})
    rig.trained.save(40)
    assert rig.export(changes={"checkpoint": child.run.checkpoint}, average=("0", "30")) == 42
    assert "@20" in capsys.readouterr().err
