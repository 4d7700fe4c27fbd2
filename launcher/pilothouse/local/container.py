"""A pod template as a local command: its volumes become folders, and mount paths are rewritten to them.

A field that a local run does not know is refused: a run that ignored it would prove nothing.
"""

import base64
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.values.rendering import Rendered

Spec = dict[str, Any]
# The pod's identity must come from the manifests, even when this process is itself a rank or a pod.
_NOT_INHERITED = re.compile(r"PILOTHOUSE_(?!WEBHOOK_URL$).*|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|TORCHELASTIC_.*")
_WORTH_RECORDING = re.compile(r"(NCCL|CUDA|TORCH|PYTORCH|NVTE|GLOO|OMP|HF|WANDB)_.*")


@dataclass(frozen=True, kw_only=True)
class Container:
    command: list[str]
    env: dict[str, str]
    folder: Path
    termination_log: Path


def build(rendered: Rendered, template: Spec, fields: Mapping[str, str], folder: Path, out: Path) -> Container:
    """`fields` holds the downward API's values by field path. Buckets and claims become folders in `out`/volumes."""
    spec = template["spec"]
    refuse_unmodelled(spec)
    container = spec["containers"][0]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounts = {m["mountPath"]: volumes[m["name"]] for m in container["volumeMounts"] if m["mountPath"] != "/dev/shm"}
    paths = {path: _volume_folder(volume, folder, out) for path, volume in mounts.items()}
    termination_log = folder / "termination-log"
    paths |= {str(out): out, "/dev/termination-log": termination_log}
    relocate = _relocator(paths, str)

    config_maps = {document["metadata"]["name"]: document["data"] for document in rendered.of_kind("ConfigMap")}
    for path, volume in mounts.items():
        sources = volume["projected"]["sources"] if "projected" in volume else [volume]
        for source in (each["configMap"] for each in sources if "configMap" in each):
            data = config_maps[source["name"]]
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                text = data[item["key"]]
                if volume["name"] == "run":
                    text = _relocator(paths, lambda target: json.dumps(str(target))[1:-1])(text)
                elif volume["name"] == "launcher":
                    text = relocate(text)
                file = paths[path] / item["path"]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text, encoding="utf-8")

    own: dict[str, str] = {}
    for entry in container["env"]:
        if "valueFrom" not in entry:
            own[entry["name"]] = relocate(_expand(entry["value"], own))
        elif (value := _referenced(entry["valueFrom"], rendered, fields)) is not None:
            own[entry["name"]] = value
    (folder / "work").mkdir()
    command = [relocate(_expand(word, own)) for word in container["command"]]
    return Container(
        command=command, env=_inherited(own) | own, folder=folder / "work", termination_log=termination_log
    )


def _volume_folder(volume: Spec, folder: Path, out: Path) -> Path:
    if "hostPath" in volume and volume["name"] != "local-ssd":
        return Path(volume["hostPath"]["path"])
    path = folder / volume["name"]
    if "csi" in volume:
        attributes = volume["csi"]["volumeAttributes"]
        prefix = re.search(r"only-dir[=:]/*([^,]*)", attributes["mountOptions"])
        path = out / "volumes" / attributes["bucketName"] / (prefix[1] if prefix else "")
    elif "persistentVolumeClaim" in volume:
        path = out / "volumes" / volume["persistentVolumeClaim"]["claimName"]
    path.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _relocator(paths: Mapping[str, Path], spell: Callable[[Path], str]) -> Callable[[str], str]:
    longest_first = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./}})-])({longest_first})(?![\w.-])")
    return lambda text: pattern.sub(lambda match: spell(paths[match[1]]), text)


def _expand(text: str, env: Mapping[str, str]) -> str:
    """Kubernetes' $(NAME) expansion, where $$ is a literal $."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[1] is None else env.get(match[1], match[0]), text)


def _referenced(source: Spec, rendered: Rendered, fields: Mapping[str, str]) -> str | None:
    """None for what only a cluster has, such as the user's Secrets. The variable is then inherited from the shell."""
    if "fieldRef" in source:
        return fields.get(source["fieldRef"]["fieldPath"], "")
    reference = source.get("secretKeyRef", {})
    for secret in rendered.of_kind("Secret"):
        if secret["metadata"]["name"] == reference.get("name") and reference["key"] in secret["data"]:
            return base64.b64decode(secret["data"][reference["key"]]).decode()
    return None


def _inherited(own: Mapping[str, str]) -> dict[str, str]:
    """This shell stands in for the image, with our own Python environment first on its PATH."""
    env = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    private = [name for name in env if name not in own and not _WORTH_RECORDING.fullmatch(name)]
    env["PILOTHOUSE_INHERITED"] = " ".join(private)
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    return env


# In each, those that are acted on, and then those that mean nothing on one machine.
_POD = (
    "containers volumes restartPolicy terminationGracePeriodSeconds "
    "affinity dnsPolicy enableServiceLinks hostIPC hostNetwork imagePullSecrets nodeSelector priorityClassName "
    "resourceClaims serviceAccountName tolerations"
)
_CONTAINER = "name command env volumeMounts image ports resources securityContext terminationMessagePolicy"
_VOLUME = "name configMap csi emptyDir hostPath persistentVolumeClaim projected"
_MOUNT = "name mountPath readOnly"
_MOUNT_SIDECARS = ("gke-gcsfuse-sidecar", "gke-parallelstore-sidecar")  # whose mounts become plain folders


def refuse_unmodelled(spec: dict[str, Any]) -> None:
    if fields := list(_unmodelled(spec)):
        raise InputError(f"a local run cannot act on the pod's {', '.join(fields)}; use `pilothouse deploy`")


def _unmodelled(spec: dict[str, Any]) -> Iterator[str]:
    first, *others = spec["containers"]
    parts = [("", spec, _POD), ("containers[0].", first, _CONTAINER)]
    parts += [(f"volumes[{volume['name']}].", volume, _VOLUME) for volume in spec["volumes"]]
    parts += [(f"volumeMounts[{mount['name']}].", mount, _MOUNT) for mount in first["volumeMounts"]]
    parts += [
        (f"volumes[{volume['name']}].projected.", source, "configMap")
        for volume in spec["volumes"]
        for source in volume.get("projected", {}).get("sources", ())
    ]
    for where, part, known in parts:
        yield from (where + field for field in part if field not in known.split())
    yield from (f"containers[{other['name']}]" for other in others if other["name"] not in _MOUNT_SIDECARS)
