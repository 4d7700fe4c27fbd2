# NCCL network plugins, which platforms.yaml names. Sources: AI-Hypercomputer/gpu-recipes (pods),
# GoogleCloudPlatform/container-engine-accelerators (versions, settings, the probe), google/nccl-plugin-gpudirect-tcpxo (scripts).
#
# name: as NCCL's "Using network" line has it.
# values: the keys under `network` that are for this plugin alone. The first names its image.
# install: an init container runs this, and copies the folder `installed` to `volume`, which the trainer has at `folder`.
# preinstalled: the folder when the image is `none`. script and env: in these, {} stands for the folder.
# networks: in mode multinic, `first`, and then one for each of the platform's rdmaNics.
# settings: variables that beat NVIDIA's tuning, and lose to the script.
# oldNccl: the images whose NCCL is older than the 2.30 that NeMo 26.06 needs.
# takesOtherNccl: its makers allow another NCCL than its own, so the training image's is then used.
# noRdma: only NCCL can use the NICs.
gib:
  name: gIB
  values: [gibVersion]
  install: /scripts/container_entry.sh install --install-nccl
  installed: /var/lib/gib
  volume: gib
  folder: /usr/local/gib  # anywhere else, NCCL falls back to TCP with only a warning
  preinstalled: /usr/local/gib
  script: "{}/scripts/set_nccl_env.sh"
  networks: {first: [default, gvnic-1], prefix: rdma-, from: 0}
  oldNccl: /gpudirect-gib/.*:v1\.(0\.[0-9]+|1\.[01])$
  # From the release notes.
  oldestDriver: {from: 1.1.2, driver: 580.95.05}
tcpxo:
  name: FasTrak
  values: [pluginVersion, daemonVersion, ncclBuildType]
  install: bash /scripts/container_entry.sh install --install-nccl
  installed: /var/lib/tcpxo
  volume: nccl-plugin-volume
  folder: /usr/local/nccl-plugin
  preinstalled: /usr/local/nvidia  # by Google's DaemonSet
  script: "{}/lib64/nccl-env-profile.sh"
  env: {NCCL_LIB_DIR: "{}/lib64", NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY: /dev/aperture_devices}
  networks: {first: [default], prefix: vpc, from: 1}
  # Google qualifies v1.0.15 with this, and the plugin's checker may insist on it.
  settings: {NCCL_NVLS_ENABLE: "1"}
  oldNccl: /gpudirect-tcpxo/.*:v1\.0\.([0-9]|1[0-5])(-[0-9]+)?$
  takesOtherNccl: true
  noRdma: true
  # Mounts of the trainer's container.
  volumeMounts: [{name: aperture-devices, mountPath: /dev/aperture_devices}]
  hostPaths: {aperture-devices: /dev/aperture_devices, libraries: /home/kubernetes/bin/nvidia, proc-sys: /proc/sys, sys: /sys}
  # A native sidecar. Unless it is privileged, GKE's device injector gives it daemonDevices.
  daemon:
    name: tcpxo-daemon
    image: us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/tcpgpudmarxd-dev:v1.0.21
    restartPolicy: Always
    # timeout passes SIGTERM on, and ends a daemon that is still there 20 s later. It would otherwise hold up a restart
    # for the whole of the pod's grace period.
    command: [timeout, --foreground, --kill-after=20, "0", bash, /fts/entrypoint_rxdm_container.sh]
    args: [--num_hops=2, --num_nics=8, --uid=, --alsologtostderr]
    env:
      - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
      - {name: HEALTH_CHECK_LOG_FILE, value: /run/health-check}
    # It writes the file after about 30 s, and on a bad host never.
    startupProbe: {exec: {command: [cat, /run/health-check]}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 90}
    securityContext: {capabilities: {add: [NET_ADMIN, NET_BIND_SERVICE]}}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      - {name: libraries, mountPath: /usr/local/nvidia}
      - {name: sys, mountPath: /hostsysfs}
      - {name: proc-sys, mountPath: /hostprocsysfs}
  # Before v1.0.11 it writes no such file, says the release note. Google's recipes still name those, so they get a wait.
  oldDaemon:
    images: :v1\.0\.(0?[0-9]|10)([-_].*)?$
    startupProbe: {exec: {command: ["true"]}, initialDelaySeconds: 30}
  daemonDevices: [nvidia0, nvidia1, nvidia2, nvidia3, nvidia4, nvidia5, nvidia6, nvidia7, nvidiactl, nvidia-uvm, dmabuf_import_helper]
