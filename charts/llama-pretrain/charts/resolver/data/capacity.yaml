# Ways to get nodes. Sources: AI-Hypercomputer/xpk and GoogleCloudPlatform/cluster-toolkit (labels, taints), GKE's manual.
#
# label: selects the nodes. taints: those that such a node pool may have. All have the prefix cloud.google.com/.
reservation:
  label: reservation-name
  taints: [reservation-name]
spot:
  label: gke-spot
  taints: [gke-spot, gke-provisioning]
  # Assumed: the top of the 5 to 15% a day that Google once published for preemptible VMs. It has no figure for GPUs.
  preemptionsPerNodeDay: 0.15
flex-start:
  label: gke-flex-start
  taints: [gke-flex-start, gke-queued]
  longestLeaseS: 604800
