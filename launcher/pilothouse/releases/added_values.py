"""The values that a command adds for one phase of one release. `ofPhases` keeps them apart from the user's."""

import json
from dataclasses import asdict

from pilothouse.clients.request import Request
from pilothouse_pod.spec.allocation import Known

KEY = "ofPhases"
PREBUILT, HAS_TRAINED = "prebuiltWorkload", "hasTrained"


def with_added(request: Request, phase: str, key: str, value: object) -> Request:
    return request.with_values({f"{KEY}.{phase}.{key}": value})


def with_known(request: Request, phase: str, known: Known) -> Request:
    return with_added(request, phase, "known", json.dumps(asdict(known)))


def as_prepared(request: Request, phase: str) -> Request:
    return with_added(request, phase, "training.finetune.prepared", True)


def as_trained(request: Request, phase: str) -> Request:
    """Its training's JobSet then completes with no pod."""
    return with_added(as_prepared(request, phase), phase, HAS_TRAINED, True)
