"""The runtime inside each pod. Standard library only, apart from the trainers."""

import sys

from pilothouse_pod.moved import OldPaths

sys.meta_path.append(OldPaths())
