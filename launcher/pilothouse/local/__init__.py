"""Running a rendered JobSet on this machine: stand-ins for the kubelet and the Job and JobSet controllers."""
