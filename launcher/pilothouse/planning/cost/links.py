"""Transfers between GPUs: how long their bytes take at the data sheets' speeds, and how many hops they make."""

from typing import Any, NamedTuple

from pilothouse.planning.placement import place
from pilothouse.values.tables import yaml_table
from pilothouse_pod.spec.run import Run


class Transfer(NamedTuple):
    nvlink_s: float = 0.0
    network_s: float = 0.0
    calls: float = 0.0
    hops: float = 0.0  # over the network, one after the other

    def __mul__(self, times: Any) -> "Transfer":
        return Transfer(self.nvlink_s * times, self.network_s * times, self.calls * times, self.hops * times)


def machine_of(run: Run) -> dict[str, Any]:
    """The row of platforms.yaml. The workstation is planned as an A3 Ultra."""
    return dict(yaml_table("platforms.yaml")[run.platform.name if run.platform.accelerator else "a3ultra"])


class Links:
    def __init__(self, run: Run) -> None:
        speeds = machine_of(run)["linkGbPerS"]
        self._nvlink, self._network = speeds["nvlink"] * 1e9, speeds["rdma"] * 1e9  # bytes a second
        self.host, self.memory = speeds["host"] * 1e9, speeds["hbm"] * 1e9
        self._placement = place(run)

    def _sharing_nvlink(self, size: int, stride: int) -> int:
        """How many members of a group share NVLink."""
        if not self._placement.leaves_nvlink(size, stride):
            return size
        return max(1, min(size // 2, self._placement.nvlink_gpus // stride))

    def ring(self, size: int, stride: int, payload: float, calls: float = 1) -> Transfer:
        """An all-gather or reduce-scatter. The members of one NVLink domain pool their NICs."""
        if size == 1 or not payload:
            return Transfer()
        together, sent = self._sharing_nvlink(size, stride), payload * (size - 1) / size
        nvlink_s = sent / self._nvlink if together > 1 else 0.0
        network_s = sent / together / self._network if together < size else 0
        return Transfer(nvlink_s, network_s, calls, calls * (size / together - 1))

    def all_to_all(self, size: int, payload: float, targets: int, spread: int, *, once: bool) -> Transfer:
        """Each token goes to `targets` experts, each on `spread` ranks.

        DeepEP and HybridEP send it `once` to a rank, and once to another domain, where it is passed on.
        """
        if size == 1:
            return Transfer()
        domains = size / self._sharing_nvlink(size, 1)

        def reached(places: float) -> float:
            return places * (1 - (1 - 1 / places) ** targets) if once else targets

        inside = reached(size / spread) * spread * (size - 1) / size * (1 if once or spread > 1 else 1 / domains)
        outside = reached(domains) * (1 - 1 / domains)
        hops = 1 if domains > 1 else 0
        return Transfer(payload * inside / self._nvlink, payload * outside / self._network, 1, hops)

    def send(self, name: str, payload: float) -> Transfer:
        """To the next rank of the group with this name."""
        group = self._placement.group(name)
        if not group:
            return Transfer()
        if group.crosses_nvlink:
            return Transfer(0, payload / self._network, 1, 1)
        return Transfer(payload / self._nvlink, 0, 1, 0)
