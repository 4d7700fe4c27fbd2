"""The runtime as the chart ships it."""

import ast
import copy
import re
import subprocess
import sys

import pytest

from pilothouse.errors import InputError
from pilothouse.local.container import refuse_unmodelled
from pilothouse.paths import CHART, RUNTIME
from support.commands import chart

FILES = sorted(RUNTIME.rglob("*.py"))


IN_RANKS = ("ranks", "measures", "checksums", "evaluation_harness")


def test_the_runtime_needs_only_python_3_10():
    assert len(FILES) > 100
    for path in FILES:
        tree = ast.parse(path.read_text(), feature_version=(3, 10))
        modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        foreign = {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"pilothouse_pod"}
        runs_in_a_rank = {"engines", "data"} & set(path.relative_to(RUNTIME).parts) or path.stem in IN_RANKS
        assert runs_in_a_rank or not foreign, path


def test_the_supervisor_and_every_engines_command_need_only_the_standard_library():
    modules = ["supervisor.loop", "supervisor.notifier", "stages.export", "node.rank"]
    modules += [f"engines.{name}.command" for name in ("bridge", "nemo2", "smoke")]
    program = "".join(f"import pilothouse_pod.{module}\n" for module in modules)
    done = subprocess.run([sys.executable, "-S", "-c", program], cwd=RUNTIME.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def runtime_sources(rendered):
    sources = (source.get("configMap") for source in rendered.pod["spec"]["volumes"][0]["projected"]["sources"])
    return [source for source in sources if source and not source["name"].endswith(("-values", "-pause"))]


@pytest.mark.parametrize(("sets", "unused"), [((), {"nemo2", "smoke"}), (("workload_launcher=exit",), set())])
@pytest.mark.usefixtures("whole_chart")
def test_the_config_maps_hold_the_runtime_exactly_but_for_trainers_that_nothing_can_start(sets, unused):
    rendered = chart(*sets)
    maps = {document["metadata"]["name"]: document.get("data") for document in rendered.of_kind("ConfigMap")}
    sources = runtime_sources(rendered)
    mounted = {item["path"]: maps[source["name"]][item["key"]] for source in sources for item in source["items"]}
    used = (path for path in FILES if path.parent.name not in unused)
    assert mounted == {str(path.relative_to(RUNTIME.parent)): path.read_text() for path in used}


@pytest.mark.usefixtures("whole_chart")
def test_no_config_map_mixes_folders():
    sources = runtime_sources(chart())
    folders = [{item["path"].rpartition("/")[0] for item in source["items"]} for source in sources]
    assert max(map(len, folders)) == 1
    assert len(set().union(*folders)) > 10


def test_templates_read_tables_from_the_resolver():
    """The top chart has none, and Helm gives an empty text for a file that is missing."""
    texts = [path.read_text() for path in CHART.glob("**/templates/*")]
    owners = {owner for text in texts for owner in re.findall(r'(\w*)\.Files\.Get (?:\(printf )?"data/', text)}
    assert owners == {"resolver"}


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("initContainers", lambda spec: spec.update(initContainers=[{"name": "fetch"}])),
        ("containers[exporter]", lambda spec: spec["containers"].append({"name": "exporter"})),
        ("containers[0].args", lambda spec: spec["containers"][0].update(args=["x"])),
        ("volumeMounts[runtime].subPath", lambda spec: spec["containers"][0]["volumeMounts"][0].update(subPath="x")),
        ("volumes[keys].secret", lambda spec: spec["volumes"].append({"name": "keys", "secret": {}})),
        ("projected.downwardAPI", lambda spec: spec["volumes"][0]["projected"]["sources"].append({"downwardAPI": {}})),
    ],
)
def test_a_local_run_refuses_a_pod_field_that_it_does_not_model(field, change):
    spec = copy.deepcopy(chart("embedded=true", "artifacts.bucket=logs", "workload.gcsSidecarImage=x").pod["spec"])
    refuse_unmodelled(spec)
    change(spec)
    with pytest.raises(InputError, match=re.escape(field)):
        refuse_unmodelled(spec)
