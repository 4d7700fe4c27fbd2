"""The tokens at which an export stops, from a real tokenizer."""

import json
import shutil

import pytest

from pilothouse_pod.engines import hf_folder
from pilothouse_pod.records.export_record import TOKEN_IDS
from support import ROOT

pytestmark = pytest.mark.slow
DOCUMENT, OPENING, TURN = 0, 1, 2


@pytest.fixture
def ids(tmp_path):
    def run(*words, eos="<|endoftext|>", generation=None):
        source = shutil.copytree(
            ROOT / ".tools/smollm2", tmp_path / "source", ignore=shutil.ignore_patterns("*ors", "config.json")
        )
        settings = json.loads((source / "tokenizer_config.json").read_text())
        (source / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": eos}))
        if generation:
            (source / "generation_config.json").write_text(json.dumps(generation))
        (draft := tmp_path / "draft").mkdir()
        assert hf_folder.main([*(word.format(source) for word in words), str(source), str(draft)]) == 0
        assert (draft / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
        return json.loads((draft / TOKEN_IDS).read_text())

    return run


@pytest.mark.parametrize(
    ("words", "options", "stops"),
    [
        (["--taught=chat"], {}, [TURN, DOCUMENT]),
        (["--taught=chat"], {"generation": {"eos_token_id": [7, DOCUMENT]}}, [TURN, DOCUMENT, 7]),
        (["--taught=documents"], {"eos": "<|im_end|>"}, [DOCUMENT, TURN]),
        (["--taught=documents", "--separator=<|im_start|>"], {}, [OPENING, DOCUMENT]),
        ([], {}, [DOCUMENT]),
    ],
)
def test_it_stops_first_at_what_training_taught_and_then_where_the_tokenizers_model_did(ids, words, options, stops):
    assert ids(*words, **options)["stops"] == stops


@pytest.mark.parametrize(("theirs", "stops"), [(DOCUMENT, False), ([DOCUMENT, TURN], True)])
def test_it_says_whether_an_adapters_base_stops_there(ids, theirs, stops):
    assert ids("--taught=chat", "--base={}", generation={"eos_token_id": theirs})["base_stops"] == stops
