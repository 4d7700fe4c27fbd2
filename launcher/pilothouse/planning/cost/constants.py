"""The fitted constants of the step-time model. `make fit` writes constants.yaml; see docs/reference/plan-model.md."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.planning.cost import published
from pilothouse.yaml_files import parse_yaml
from pilothouse_pod.spec.run import Run

FILE = Path(__file__).with_name("constants.yaml")


@dataclass(frozen=True, kw_only=True)
class Constants:
    # For each GPU. The first four are shares of its peak: for attention, the BF16 one.
    bf16: float
    fp8: float
    fp4: float = 1.0
    attention: float
    call_s: float  # the host's time for one call of a linear layer

    release: float  # for each release: scales the time outside matrix products, which is what releases improve

    block_scaling: float  # the speed of a product with a scale for each block, beside one with a single scale
    tail: float  # the elements of output for which a product's last wave of tiles runs idle
    operands: float  # the share of its operands' traffic that a product waits for
    memory: float  # the share of the memory's bandwidth that other operators reach
    kernel_s: float  # for each kernel, whatever its size
    expert_calls: float  # each expert's part of a call
    softmax_width: float  # a score's softmax takes as long as this many multiply-adds
    edge_keys: float  # starting on a query takes as long as this many keys
    fp8_attention: float  # its speed beside BF16's
    running_ahead: float  # how well the host's time hides behind the GPU's, as the p of a p-norm
    running_ahead_of_experts: float  # the same where the host waits for the experts' token counts
    nvlink: float  # shares of the links' speeds
    network: float
    all_to_all: float  # the speed of NCCL's all-to-all, and of DeepEP's and HybridEP's, beside a ring's
    dispatcher: float
    collective_s: float  # for each collective, whatever its size
    hop_s: float  # and for each of its hops over the network
    tp_exposed: float  # the share of an overlapped transfer's time that computation still loses
    cp_exposed: float
    ep_exposed: float
    dp_exposed: float
    pp_exposed: float
    step_s: float  # for each step: logging, clipping, and waiting for them
    stragglers: float  # what each doubling of the GPUs adds to the wait for the slowest


@functools.cache
def fitted() -> dict[str, Any]:
    return dict(parse_yaml(FILE.read_text(), FILE.name))


def release_of(run: Run, table: Mapping[str, Any]) -> str:
    """The fitted release that is nearest to the image's."""
    return published.nearest_release(table["releases"], published.container_of(run.image))


def constants_for(run: Run, table: Mapping[str, Any] | None = None) -> Constants:
    table = table or fitted()
    return constants_in(table, run.platform.gpu, release_of(run, table))


def constants_in(table: Mapping[str, Any], gpu: str, release: str) -> Constants:
    return Constants(**table["gpus"][gpu], **table["shared"], release=table["releases"][release])
