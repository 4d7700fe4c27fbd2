"""The keeper's container command. The chart gives it the flags."""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

from pilothouse_keeper.api import Api
from pilothouse_keeper.decisions import Settings
from pilothouse_keeper.loop import Keeper
from pilothouse_keeper.notifier import KeeperNotifier
from pilothouse_keeper.run_alerts import AlertLimits
from pilothouse_pod.telemetry import metrics


def main() -> None:
    parser = argparse.ArgumentParser(prog="pilothouse_keeper", description=__doc__)
    parser.add_argument("--namespace", action="append", default=[])
    parser.add_argument("--max-quarantined", type=int)
    parser.add_argument("--dead-after-s", type=int, default=Settings.dead_after_s)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--probe-namespace", default="")
    parser.add_argument("--webhook-file", type=Path)
    parser.add_argument("--stuck-after-s", type=int, default=AlertLimits.stuck_after_s)
    parser.add_argument("--silent-after-s", type=int, default=AlertLimits.silent_after_s)
    parser.add_argument("--metrics-port", type=int)
    parser.add_argument("--account", type=Path, default=Path("/var/run/secrets/kubernetes.io/serviceaccount"))
    args = parser.parse_args()
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        parser.error("this runs in a pod; install it with `helm install keeper charts/keeper`")
    settings = Settings(
        namespaces=tuple(args.namespace),
        max_quarantined=args.max_quarantined,
        dead_after_s=args.dead_after_s,
        probe_namespace=args.probe_namespace,
    )
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(asctime)s %(levelname)s %(message)s")
    scope = ", ".join(settings.namespaces) or "every namespace"
    logging.info("watching the runs in %s%s", scope, ", as a dry run" if args.dry_run else "")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # process 1 has no default handler
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    api = Api(server, args.account)
    notifier = None
    if args.webhook_file or args.metrics_port:
        limits = AlertLimits(stuck_after_s=args.stuck_after_s, silent_after_s=args.silent_after_s)
        notifier = KeeperNotifier(api, settings.namespaces, limits, args.webhook_file)
        if args.metrics_port:
            metrics.serve("", args.metrics_port, notifier.exposition)
    Keeper(api, settings, args.dry_run, notifier).run_forever()


if __name__ == "__main__":
    main()
