"""The fields of a pod that a local run knows. Any other is refused: a run that ignored it would prove nothing."""

from collections.abc import Iterator
from typing import Any

from pilothouse.errors import InputError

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
