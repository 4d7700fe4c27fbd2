"""The export stage around an average, and its check. tests/bridge has the real converter."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from test_export_stage import WRITES, Rig

from pilothouse_pod.checkpoints import readers
from pilothouse_pod.engines.hf_losses import Scores
from pilothouse_pod.records import holds
from pilothouse_pod.records.export_record import RECORD, Averaged, ExportRecord
from pilothouse_pod.records.proof import Proof, write_proof
from pilothouse_pod.spec.identity import VOCABULARY
from pilothouse_pod.stages import export_average
from pilothouse_pod.stages.export_check import ExportDiffersError
from pilothouse_pod.stages.preparation import run_program
from support.checkpoint_folders import Trained, contents

UNCHECKED = {"check_export": False}


@pytest.fixture
def rig(tmp_path):
    made = Rig(tmp_path)
    made.trained.save(10, 20)
    made.other = Trained(tmp_path / "other", keep=1)
    made.other.begin()
    made.other.save(30)
    return made


def test_no_run_prunes_a_checkpoint_while_it_is_averaged(rig, monkeypatch):
    def train_on_meanwhile(*arguments):
        rig.trained.save(*range(30, 90, 10))
        rig.other.save(40)
        return run_program(*arguments)

    monkeypatch.setattr("pilothouse_pod.stages.export.run_program", train_on_meanwhile)
    assert rig.export(changes=UNCHECKED, average=("10", "20", str(rig.other.folder))) == 0
    assert (rig.trained.steps[:3], rig.other.steps, rig.other.save(50).steps) == ([10, 20, 40], [30, 40], [50])
    record = json.loads((rig.folder / RECORD).read_text())
    assert (record["kind"], [each["step"] for each in record["averaged"]]) == ("average", [10, 20, 30])


@pytest.mark.parametrize(("program", "left"), [(WRITES, [40]), ("sys.exit(42)", [40]), ("sys.exit(1)", [30, 40])])
def test_the_commands_holds_are_given_up_unless_the_export_will_restart(rig, program, left):
    records = readers.records_of(rig.other.store.at(30).path)
    holds.take(records, holds.Hold(step=30, run="x-average", namespace="", folder=str(rig.folder)))
    rig.export(program, UNCHECKED, average=("10", f"{rig.other.folder}/iter_0000030"))
    assert rig.other.save(40).steps == left


def test_an_average_is_done_once_and_never_takes_the_place_of_an_ordinary_export(rig):
    assert rig.export(changes=UNCHECKED, average=("10", "20")) == 0
    assert rig.export("sys.exit(9)", UNCHECKED, average=("10", "20")) == 0
    assert (rig.export(), rig.step(), rig.step("-average")) == (0, 20, 10)
    before = contents(rig.folder)
    assert (rig.export(changes=UNCHECKED, average=("10", "20")), contents(rig.folder)) == (42, before)


@pytest.mark.parametrize("entry", ["15", "{}/checkpoints/iter_0000010", "{}/unmounted/iter_0000010", "{}/other"])
def test_what_is_absent_twice_or_of_another_vocabulary_is_refused(rig, entry):
    for trained in (rig.trained, rig.other):
        trained.store.write(dataclasses.replace(trained.store.ledger(), inputs={VOCABULARY: trained.folder.name}))
    assert (rig.export(changes=UNCHECKED, average=("10", entry.format(rig.root))), rig.folder.exists()) == (42, False)


@pytest.mark.parametrize(("rope", "longest"), [({}, 65536), ({"rope_scaling": {"rope_type": "linear"}}, 4096)])
def test_an_export_keeps_the_context_of_a_longer_parent(rig, rope, longest):
    rig.other.run = dataclasses.replace(rig.other.run, sequence_length=65536)
    rig.other.begin()
    chat = Trained(rig.root / "chat", pretrained=str(rig.other.save(40).folder))
    chat.begin()
    config = json.dumps({"max_position_embeddings": 4096} | rope)
    program = f"{WRITES}; (out / 'config.json').write_text({config!r})"
    assert rig.export(program, {"checkpoint": chat.save(20).run.checkpoint}) == 0
    assert json.loads((rig.folder / "config.json").read_text())["max_position_embeddings"] == longest


LOSSES = (1.0, 3.0, 5.0, 7.0)
NUMBERS = torch.randn(2, 50, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
MEAN = NUMBERS.float().mean(0).bfloat16()


def checked(root, monkeypatch, *, average=MEAN, rise=0.0, stored=(LOSSES, LOSSES)):
    """transformers gives each checkpoint LOSSES on any sequence, and the average so much more."""
    checkpoints, draft = [root / "0", root / "1"], root / "draft"
    for n, (folder, weight) in enumerate(zip((*checkpoints, draft), (*NUMBERS, average), strict=True)):
        folder.mkdir()
        save_file({"w": weight.clone()}, folder / "model.safetensors")
        if n < 2 and stored[n]:
            write_proof(folder, Proof(tokens=((n,) * 5,), losses=(stored[n],)))

    def score(folder, tokens):
        return Scores(tokens=tuple(tokens), losses=(tuple(x + rise * (folder == draft) for x in LOSSES),) * len(tokens))

    monkeypatch.setattr(export_average, "score", score)
    record = ExportRecord(averaged=(Averaged(), Averaged()))
    return export_average.check_average(draft, record, checkpoints, lambda each: shutil.copytree(each, draft / "one"))


@pytest.mark.parametrize(
    ("case", "loss", "agreements"),
    [
        ({"rise": -0.5}, 3.5, ["same", "same", "same"]),
        ({"rise": 0.25}, 4.25, ["doubtful", "same", "same"]),
        ({"stored": ((1.0, 3.0, 5.0, 8.0), LOSSES)}, 4.0, ["doubtful", "doubtful", "same"]),
        ({"stored": (LOSSES, None)}, 4.0, ["", "same", ""]),
    ],
)
def test_an_average_is_as_sure_as_its_least_sure_part(tmp_path, monkeypatch, case, loss, agreements):
    record = checked(tmp_path, monkeypatch, **case)
    assert (record.trainer_loss, record.export_loss) == (4.0, loss)
    assert [each.agreement for each in (record, *record.averaged)] == agreements


@pytest.mark.parametrize(
    "case",
    [
        {"average": NUMBERS[0]},
        {"average": MEAN * 1.02},
        {"average": torch.cat([MEAN[:-1], NUMBERS[0, -1:]])},
        {"average": MEAN * torch.nan},
        {"rise": 1.0},
        {"rise": float("nan")},
        {"stored": (LOSSES[::-1], LOSSES)},
    ],
    ids=["one of them", "scaled", "its last row", "no numbers", "drifted apart", "no loss", "a wrong checkpoint"],
)
def test_an_average_that_is_wrong_is_rejected(tmp_path, monkeypatch, case):
    with pytest.raises(ExportDiffersError):
        checked(tmp_path, monkeypatch, **case)
