"""The keeper's container command. The chart gives it the flags."""

import argparse
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from pilothouse_keeper.api import Api
from pilothouse_keeper.decisions import Settings
from pilothouse_keeper.loop import Keeper
from pilothouse_keeper.notifier import KeeperNotifier
from pilothouse_keeper.run_alerts import Patience


def main() -> None:
    parser = argparse.ArgumentParser(prog="pilothouse_keeper", description=__doc__)
    parser.add_argument("--namespace", action="append", default=[])
    parser.add_argument("--max-quarantined", type=int)
    parser.add_argument("--dead-after-s", type=int, default=Settings.dead_after_s)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--webhook-file", type=Path)
    parser.add_argument("--stuck-after-s", type=int, default=Patience.stuck_after_s)
    parser.add_argument("--silent-after-s", type=int, default=Patience.silent_after_s)
    parser.add_argument("--metrics-port", type=int)
    parser.add_argument("--account", type=Path, default=Path("/var/run/secrets/kubernetes.io/serviceaccount"))
    given = parser.parse_args()
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        parser.error("this runs in a pod; install it with `helm install keeper charts/keeper`")
    settings = Settings(
        namespaces=tuple(given.namespace), max_quarantined=given.max_quarantined, dead_after_s=given.dead_after_s
    )
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(asctime)s %(levelname)s %(message)s")
    logging.info("keeping %s%s", ", ".join(settings.namespaces) or "every namespace", ", as a dry run" * given.dry_run)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # process 1 has no default handler
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    api, notifier = Api(server, given.account), None
    if given.webhook_file or given.metrics_port:
        patience = Patience(stuck_after_s=given.stuck_after_s, silent_after_s=given.silent_after_s)
        notifier = KeeperNotifier(api, settings.namespaces, patience, given.webhook_file)
        if given.metrics_port:
            threading.Thread(target=notifier.server(given.metrics_port).serve_forever, daemon=True).start()
    Keeper(api, settings, given.dry_run, notifier).keep()


if __name__ == "__main__":
    main()
