"""The wheel, a git URL and the packaged chart each work away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest
import yaml

import pilothouse
from pilothouse.paths import CHART
from pilothouse.values.recipes import all_recipes
from pilothouse.values.rendering import Rendered
from support import ROOT
from support.keeper import mount_program

KEEPER = ROOT / "charts/keeper"

# Offline: the build tools and the dependencies come from the test environment.
PIP = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def sh(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a git URL, so it holds only what a clone would."""
    folder = tmp_path_factory.mktemp("wheel")
    repository = folder / "repository"
    for name in ("charts", "launcher", "recipes", "tools"):
        shutil.copytree(ROOT / name, repository / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*identity, "commit", "-m", "all")):
        sh("git", *words, cwd=repository)
    sh(*PIP, "--wheel-dir", folder, f"git+file://{repository}")
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_both_packages_the_chart_and_the_recipes(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"pilothouse_pod/supervisor/loop.py", "pilothouse/chart/.helmignore", "pilothouse/chart/launcher.sh"} <= set(
        names
    )
    assert "pilothouse_keeper/decisions/recovery.py" in names
    assert sum("/recipe_files/" in name for name in names) == len(all_recipes())
    assert not any("__pycache__" in name for name in names)


def test_the_installed_wheel_renders_and_trains(wheel, tmp_path):
    home = tmp_path / "env"
    venv.create(home)
    sh(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        wheel,
    )
    # A plain path entry brings the dependencies, and not the .pth file that points at the checkout.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    (home / "bin/torchrun").write_text(f'#!/bin/sh\nexec "{home}/bin/python" -m torch.distributed.run "$@"\n')
    (home / "bin/torchrun").chmod(0o755)
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert str(home) in sh(home / "bin/python", "-c", "from pilothouse.paths import CHART; print(CHART)", **options)
    assert "kind: JobSet" in sh(home / "bin/pilothouse", "render", "llama31-405b-fp8mx", **options)
    smoke = ("run", "smoke", "--platform", "local", "--gpus", "1", "-ms", "3")
    assert "succeeded" in sh(home / "bin/pilothouse", *smoke, **options).lower()


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_the_packaged_chart_is_clean_and_installs_by_itself(apiserver, namespace, tmp_path, helm):
    shutil.copytree(CHART, tmp_path / "chart")
    stray = tmp_path / "chart/charts/runtime/pilothouse_pod/engines/__pycache__"
    stray.mkdir(exist_ok=True)
    (stray / "bridge.cpython-311.pyc").touch()
    sh(helm, "package", tmp_path / "chart", "--destination", tmp_path)
    package = next(tmp_path.glob("*.tgz"))
    with tarfile.open(package) as archive:
        assert not [name for name in archive.getnames() if "__pycache__" in name]
    sh(helm, "install", "x", package, "-n", namespace, "--kubeconfig", apiserver.kubeconfig)
    assert len(apiserver.items("jobset.x-k8s.io/v1alpha2", "JobSet", namespace)) == 1


def assert_keeper_starts(helm, chart, folder):
    """Imports the program from what the chart mounts, with nothing else but the standard library."""
    rendered = Rendered(sh(helm, "template", chart))
    mount_program(*rendered.of_kind("Deployment"), *rendered.of_kind("ConfigMap"), folder)
    assert "--dry-run" in sh(sys.executable, "-E", "-S", "-B", "-m", "pilothouse_keeper", "--help", cwd=folder)
    for link in KEEPER.glob("shared/**/*.py"):
        assert link.is_symlink(), "a copy would drift from the pod's module"
        module = link.relative_to(KEEPER / "shared")
        assert link.resolve() == (CHART / "charts/runtime/pilothouse_pod" / module).resolve()
        assert (folder / "pilothouse_pod" / module).read_text() == link.read_text()


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_the_keepers_chart_carries_all_that_its_program_imports(helm, tmp_path):
    assert_keeper_starts(helm, KEEPER, tmp_path / "from-checkout")
    sh(helm, "package", KEEPER, "--destination", tmp_path)
    assert_keeper_starts(helm, next(tmp_path.glob("*.tgz")), tmp_path / "from-archive")


def test_the_keepers_chart_in_the_wheel_is_whole(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "wheel")
    assert_keeper_starts("helm", tmp_path / "wheel/pilothouse/keeper_chart", tmp_path / "mounted")


def test_the_keepers_chart_refuses_a_checkout_without_symbolic_links(tmp_path):
    shutil.copytree(KEEPER, tmp_path / "keeper")
    link = next(KEEPER.glob("shared/**/*.py"))
    (tmp_path / "keeper" / link.relative_to(KEEPER)).write_text(os.readlink(link))
    result = subprocess.run(["helm", "template", tmp_path / "keeper"], capture_output=True, text=True)
    assert result.returncode == 1
    assert link.name in result.stderr and "core.symlinks" in result.stderr


def test_the_keepers_objects_pass_the_api_server(apiserver):
    sets = "metrics.podMonitoring=true,notify.webhookSecret=chat"
    rendered = Rendered(sh("helm", "template", KEEPER, "--set", sets))
    assert {"PodMonitoring", "Rules"} < {apiserver.create(each, dry_run=True)["kind"] for each in rendered.objects}


def test_the_chart_and_the_command_have_one_version():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"]
    assert sh(sys.executable, "-m", "pilothouse", "--version") == f"pilothouse {version}\n"
    assert pilothouse.__version__ == version == yaml.safe_load((KEEPER / "Chart.yaml").read_text())["version"]


def test_help_imports_no_heavy_client():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pilothouse", "--help"], capture_output=True, text=True
    )
    modules = {line.rsplit("|", 1)[1].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"kubernetes", "google.cloud.storage", "pyhelm3", "torch", "jinja2", "yaml", "rattler"}


@pytest.mark.parametrize(("words", "offered"), [("dep", "deploy"), ("render llama31-405b-fp8m", "llama31-405b-fp8mx")])
def test_shell_completion(words, offered):
    env = {
        "_PILOTHOUSE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"pilothouse {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert sh(sys.executable, "-m", "pilothouse", env=os.environ | env).split() == [offered]
