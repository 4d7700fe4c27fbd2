import dataclasses
import shutil
import subprocess

import pytest

from pilothouse_pod.probe import hardware
from pilothouse_pod.records.artifact_format import FAULT
from support.commands import chart


@pytest.fixture(scope="module")
def run():
    return chart().run


@pytest.fixture
def devices(tmp_path):
    """/dev of a healthy A4X pod."""
    root = tmp_path / "dev"
    (root / "nvidia-caps-imex-channels").mkdir(parents=True)
    for name in ("nvidiactl", "nvidia-uvm", "nvidia-caps-imex-channels/channel0", *(f"nvidia{i}" for i in range(4))):
        (root / name).touch()
    return root


@pytest.fixture
def build(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def build(source, *link, name=hardware.PLUGIN):
        command = ["cc", "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-", f"-L{tmp_path}", *link]
        subprocess.run(command, input=source.encode(), check=True)
        return tmp_path / name

    return build


@pytest.fixture
def check_plugin(run, devices, tmp_path):
    gib = {"LD_LIBRARY_PATH": str(tmp_path), "NCCL_NET": "gIB"}
    return lambda **env: hardware.check_hardware(run, gib | env, devices=devices)


def test_a_missing_gpu_is_a_fault_of_the_node(run, devices):
    (devices / "nvidia2").unlink()
    failure = hardware.check_hardware(run, {}, devices=devices)
    assert (failure.cause, failure.kind) == ("gpus_missing", FAULT)
    assert "3 of the 4" in failure.summary


def test_an_imex_channel_is_needed_only_for_nvlink_between_nodes(run, devices):
    (devices / "nvidia-caps-imex-channels/channel0").unlink()
    assert hardware.check_hardware(run, {}, devices=devices).cause == "imex_channel_missing"
    assert hardware.check_hardware(run, {"NCCL_MNNVL_ENABLE": "0"}, devices=devices) is None
    assert hardware.check_hardware(dataclasses.replace(run, nodes=1), {}, devices=devices) is None
    no_racks = dataclasses.replace(run, platform=dataclasses.replace(run.platform, nodes_per_rack=1))
    assert hardware.check_hardware(no_racks, {}, devices=devices) is None


@pytest.mark.parametrize("folder", [".", "absent"])
def test_a_device_folder_that_tells_nothing_passes(run, tmp_path, folder):
    assert hardware.check_hardware(run, {}, devices=tmp_path / folder) is None


def test_a_plugin_that_loads_passes_even_if_nccl_has_to_supply_a_symbol(build, check_plugin):
    build("int ncclGetVersion(); int init() { return ncclGetVersion(); }")
    assert check_plugin() is None


def test_the_loaders_error_and_the_path_are_quoted(build, check_plugin, tmp_path):
    needed = build("int verb() { return 0; }", name="libverbs_for_test.so")
    build("int verb(); int init() { return verb(); }", "-lverbs_for_test")
    assert check_plugin() is None
    needed.unlink()
    failure = check_plugin()
    assert (failure.cause, failure.kind) == ("nccl_plugin_missing", FAULT)
    assert "libverbs_for_test.so: cannot open shared object file" in failure.evidence
    assert f"LD_LIBRARY_PATH={tmp_path}" in failure.evidence


def test_a_damaged_plugin_fails_unless_the_user_chose_another_network(check_plugin, tmp_path):
    (tmp_path / hardware.PLUGIN).write_text("not a library " * 20)
    assert "invalid ELF header" in check_plugin().evidence
    assert check_plugin(NCCL_NET="Socket") is None
    assert check_plugin(NCCL_NET_PLUGIN="none") is None


def test_an_absent_plugin_fails_unless_one_of_another_name_is_there(check_plugin, tmp_path):
    assert check_plugin().cause == "nccl_plugin_missing"
    (tmp_path / "libnccl-net-gib.so").touch()
    assert check_plugin() is None


def test_a_library_that_torch_would_bring_is_not_missed(build, check_plugin):
    runtime = build("int cuda() { return 0; }", name="libcudart.so")
    build("int cuda(); int init() { return cuda(); }", "-lcudart")
    runtime.unlink()
    assert check_plugin() is None


@pytest.mark.parametrize("action", ["_exit(1)", "sleep(30)"])
def test_a_plugin_that_quits_or_hangs_outside_nccl_proves_nothing(build, check_plugin, monkeypatch, action):
    monkeypatch.setattr(hardware, "LOAD_TIMEOUT_S", 0.5)
    build(f"#include <unistd.h>\n__attribute__((constructor)) void init() {{ {action}; }}")
    assert check_plugin() is None
