"""Our reader and writer of safetensors files against the library's, and reading ahead."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from pilothouse_pod.engines import tensor_files
from pilothouse_pod.engines.tensor_files import TensorFiles, in_threads, write_tensors

WEIGHTS = {
    "odd": torch.arange(7).bfloat16(),  # which would leave the next one unaligned
    "wide": torch.arange(600.0).view(20, 30),
    "transposed": torch.arange(12.0).view(3, 4).T,
    "empty": torch.zeros(0, 4),
    "scalar": torch.tensor(3),
    "fp8": torch.arange(8.0).to(torch.float8_e4m3fn),
}


def described(weights):
    return {name: (each.dtype, each.shape, each.float().tolist()) for name, each in weights.items()}


@pytest.mark.parametrize("shard_bytes", [100, 10**9])
def test_the_library_reads_what_is_written(tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", shard_bytes)
    write_tensors(tmp_path, [(name, each.to("meta")) for name, each in WEIGHTS.items()], iter(WEIGHTS.items()))
    places = json.loads((tmp_path / tensor_files.INDEX).read_text())["weight_map"]
    assert described({name: load_file(tmp_path / file)[name] for name, file in places.items()}) == described(WEIGHTS)
    assert (places["wide"] == places["transposed"]) == (shard_bytes > 100)
    assert described(TensorFiles(tmp_path)) == described(WEIGHTS)


@pytest.mark.parametrize("weights", [[("a", torch.zeros(3))], [("b", torch.zeros(2))], []])
def test_weights_that_are_not_those_of_the_header_are_an_error(tmp_path, weights):
    with pytest.raises((AssertionError, ValueError)):
        write_tensors(tmp_path, [("a", torch.zeros(2))], weights)


def test_what_the_library_writes_is_read_in_parts_and_a_short_file_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_REQUEST_BYTES", 100)
    path = tmp_path / "model.safetensors"
    save_file({name: each.contiguous() for name, each in WEIGHTS.items()}, path)
    assert described(TensorFiles(tmp_path)) == described(WEIGHTS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(EOFError):
        dict(TensorFiles(tmp_path))


def test_jobs_run_together_and_no_further_ahead_than_their_share_of_memory():
    together, started = threading.Barrier(4, timeout=20), []

    def job(number):
        started.append(number)
        if number < 4:
            together.wait()
        return number

    sizes = [5] * 20 + [10]
    results = []
    for number in in_threads([(size, lambda n=n: job(n)) for n, size in enumerate(sizes)], at_once=2):
        results.append(number)
        assert max(started) < number + 4
    assert results == list(range(21))
