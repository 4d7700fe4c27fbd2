"""The Kubernetes API as plain JSON.

The `kubernetes` package supplies credentials, TLS and proxies. Its typed models are skipped: they do not cover custom
resources, and are slow to import and to build.
"""

import contextlib
import json
import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote, urlencode

from pilothouse.clients import kube_config
from pilothouse.clients.kube_kinds import ACCESS_REVIEW, POD, Kind, Object, dig, name_of
from pilothouse.clients.request import Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse_keeper.repairs import Write

CONNECT_S = 7.0  # for credentials and the first answer; with start-up, an error comes within 10 s
READ_S = 30.0
QUIET_LOG_S = 600.0  # a followed log that is silent for this long may be a dead connection
PAGE = 500
ALL_NAMESPACES = ""


class Unreachable(PilothouseError):
    """No answer, or one that says to come back later."""


class ApiError(PilothouseError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Forbidden(ApiError):
    """The user's roles do not allow the request."""


class NotServed(PilothouseError):
    def __init__(self, kind: Kind) -> None:
        api = f"{kind.group}/{' or '.join(kind.versions)}"
        super().__init__(f"the cluster does not serve {kind.plural} in {api}; `pilothouse doctor` says what to install")


def connect(target: Target) -> "Cluster":
    """Raises PilothouseError, on one line, if there is no kubeconfig or the cluster does not answer."""
    chosen = kube_config.choose(target)
    started = time.monotonic()
    import kubernetes  # noqa: F401

    # On a busy machine the import takes seconds. That counts towards the timeout, but only up to 40% of it.
    timeout_s = max(CONNECT_S - (time.monotonic() - started), 0.6 * CONNECT_S)
    outcome: Future[Cluster] = Future()

    def work() -> None:
        try:
            outcome.set_result(Cluster(chosen))
        except Exception as error:
            outcome.set_exception(error)

    # Neither name resolution nor a credential plugin obeys a socket timeout. A daemon thread can be left behind.
    threading.Thread(target=work, daemon=True).start()
    try:
        return outcome.result(timeout_s)
    except TimeoutError:
        plugin = dig(chosen.user, "exec", "command")
        reason = f"no answer in {timeout_s:.1f} s" + (f", from it or from {plugin}" if plugin else "")
        raise _unreachable(chosen, reason) from None


def _unreachable(chosen: kube_config.KubeContext, reason: str) -> Unreachable:
    server = chosen.cluster["server"]
    return Unreachable(f"cannot reach the cluster at {server} (context {chosen.name}): {reason}")


def _as_strict_as_kubectl() -> ssl.SSLContext:
    """From Python 3.13 urllib3 insists on certificate extensions that older GKE clusters lack (urllib3#3614)."""
    from urllib3.util import create_urllib3_context

    context = create_urllib3_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


@contextlib.contextmanager
def _plugin_errors(context: str) -> Iterator[None]:
    """The package only logs that a credential plugin failed, and goes on without credentials."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(_one_line(record.getMessage()))
        return False

    logging.getLogger().addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger().removeFilter(keep)
    if messages:
        raise PilothouseError(
            f"the credential plugin of context {context} failed: {messages[0][:400]}; "
            "on GKE, install gke-gcloud-auth-plugin and run `gcloud auth login`"
        )


class Cluster:
    """Methods work in `namespace` unless given another. They may be called from several threads."""

    def __init__(self, chosen: kube_config.KubeContext) -> None:
        from kubernetes import client, config
        from kubernetes.client.rest import RESTClientObject

        self._chosen = chosen
        self.namespace, self.context, self.server = chosen.namespace, chosen.name, str(chosen.cluster["server"])
        self._configuration = client.Configuration()
        self._credentials_lock = threading.Lock()
        try:
            with _plugin_errors(self.context):
                config.load_kube_config_from_dict(chosen.as_kubeconfig(), client_configuration=self._configuration)
            self._pool = RESTClientObject(self._configuration).pool_manager
            if self._configuration.verify_ssl and self._configuration.ssl_ca_cert:
                self._pool.connection_pool_kw["ssl_context"] = _as_strict_as_kubectl()
        except (config.ConfigException, OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"context {self.context} of the kubeconfig cannot be used: {_one_line(error)}") from error
        groups = self._json("GET", "/apis").get("groups", [])
        self._served = {group["name"]: {entry["version"] for entry in group["versions"]} for group in groups}
        self._served[""] = {"v1"}

    def version_of(self, kind: Kind) -> str | None:
        """The best version of the kind's group that the cluster serves."""
        return next((version for version in kind.versions if version in self._served.get(kind.group, ())), None)

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> Object | None:
        try:
            return self._json("GET", self._path(kind, namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def items(
        self, kind: Kind, *, labels: str = "", fields: str = "", namespace: str | None = None, paged: bool = True
    ) -> list[Object]:
        """Every match of the selectors. Without `paged` it takes exactly one request."""
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": PAGE if paged else None}
        found: list[Object] = []
        while True:
            try:
                page = self._json("GET", self._path(kind, namespace), query)
            except ApiError as error:
                if error.status == 410 and query.get("continue"):  # the pages' snapshot was compacted away
                    return self.items(kind, labels=labels, fields=fields, namespace=namespace, paged=False)
                if error.status == 404:
                    raise NotServed(kind) from error
                raise
            found += page.get("items") or []
            query["continue"] = dig(page, "metadata", "continue")
            if not query["continue"]:
                return found

    def dry_run(self, kind: Kind, document: Object) -> None:
        """Have the server validate a new object and run its webhooks. Nothing is stored."""
        placed = {**document, "metadata": {**document["metadata"], "namespace": self.namespace}}
        self._json("POST", self._path(kind), {"dryRun": "All", "fieldValidation": "Strict"}, placed)

    def create(self, kind: Kind, document: Object) -> Object:
        """The document needs no `apiVersion`. Returns the object as it was stored."""
        api_version = f"{kind.group}/{self.version_of(kind)}".removeprefix("/")
        return self._json("POST", self._path(kind), body={"apiVersion": api_version, **document})

    def delete(self, kind: Kind, name: str) -> None:
        """Deletes the object, if there is one."""
        try:
            self._json("DELETE", self._path(kind, None, name))
        except ApiError as error:
            if error.status != 404:
                raise

    def patch(self, kind: Kind, name: str, change: Object) -> Object:
        """Returns the object as it is afterwards."""
        return self._json("PATCH", self._path(kind, None, name), body=change)

    def send(self, write: Write) -> None:
        self._json(
            write.method, self._path(write.kind, write.namespace, write.name, write.subresource), body=write.body
        )

    def allows(self, verb: str, kind: Kind, subresource: str = "") -> bool:
        attributes = {"verb": verb, "group": kind.group, "resource": kind.plural, "subresource": subresource}
        review = {"spec": {"resourceAttributes": {**attributes, "namespace": self.namespace}}}
        return bool(dig(self._json("POST", self._path(ACCESS_REVIEW), body=review), "status", "allowed"))

    def wait_for_change(self, kind: Kind, seen: Object, timeout_s: int) -> None:
        """Return once the object differs from `seen`, or after the timeout. The caller then reads it again."""
        deadline = time.monotonic() + timeout_s
        # With no resourceVersion the watch begins at the present state, so there is no old version to expire.
        query = {"watch": "true", "fieldSelector": f"metadata.name={name_of(seen)}", "timeoutSeconds": timeout_s}
        with contextlib.suppress(ApiError, Unreachable, ValueError):
            for line in self._lines(self._path(kind), query, timeout_s + READ_S):
                event = json.loads(line)
                if event.get("type") == "ERROR":
                    break
                if dig(event, "object", "metadata", "resourceVersion") != seen["metadata"].get("resourceVersion"):
                    return
        # A watch that is denied, cut or expired must not turn the caller into a busy loop.
        time.sleep(max(0.0, deadline - time.monotonic()))

    def log(
        self, pod: str, container: str, *, tail: int | None = None, since: str = "", follow: bool = False
    ) -> Iterator[bytes]:
        """A container's lines, each after the kubelet's time and a space."""
        query = {"container": container, "timestamps": "true", "tailLines": tail, "sinceTime": since}
        query["follow"] = "true" if follow else None
        return self._lines(self._path(POD, None, pod, "log"), query, QUIET_LOG_S if follow else CONNECT_S)

    def _path(self, kind: Kind, namespace: str | None = None, name: str = "", subresource: str = "") -> str:
        version = self.version_of(kind)
        if not version:
            raise NotServed(kind)
        parts = kind.path(version, self.namespace if namespace is None else namespace, name, subresource)
        return "/" + "/".join(quote(part, safe="") for part in parts)

    def _json(self, method: str, path: str, query: Object | None = None, body: Object | None = None) -> Object:
        with self._response(method, path, query or {}, body, READ_S) as response:
            data = response.read()
        with contextlib.suppress(ValueError):
            answer = json.loads(data)
            if isinstance(answer, dict):
                return answer
        raise _unreachable(self._chosen, "the server at that address is not a Kubernetes API server")

    def _lines(self, path: str, query: Object, read_s: float) -> Iterator[bytes]:
        with self._response("GET", path, query, None, read_s) as response:
            rest = b""
            for chunk in response.stream(2**16):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines
            if rest:
                yield rest

    @contextlib.contextmanager
    def _response(self, method: str, path: str, query: Object, body: Object | None, read_s: float) -> Iterator[Any]:
        import urllib3

        headers = {"Accept": "application/json, */*", "User-Agent": "pilothouse"}
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._credentials_lock, _plugin_errors(self.context):  # an expired token is renewed here
            for setting in self._configuration.auth_settings().values():
                if setting["value"]:
                    headers[setting["key"]] = setting["value"]
        given = urlencode({key: value for key, value in query.items() if value not in (None, "")})
        response = None
        try:
            response = self._pool.request(
                method,
                self._configuration.host + path + (f"?{given}" if given else ""),
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_S, read=read_s),
                retries=urllib3.Retry(
                    total=2, connect=0, read=0, other=0, status_forcelist=[429], raise_on_status=False
                ),
                redirect=False,
                preload_content=False,
            )
            if response.status >= 300:
                raise self._error_for(response.status, response.read())
            yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = getattr(error, "reason", None) or error
            raise _unreachable(self._chosen, _one_line(cause.__cause__ or cause)) from error
        except ValueError as error:  # its text would quote the header, and so the token
            raise InputError(f"context {self.context} has a server or a token that HTTP cannot carry") from error
        finally:
            if response is not None:
                response.close()

    def _error_for(self, status: int, data: bytes) -> PilothouseError:
        try:
            message = _one_line(json.loads(data)["message"])
        except (ValueError, LookupError, TypeError):
            message = f"HTTP {status} from {self._configuration.host}"
        if status == 401:
            return ApiError(status, f"the cluster refused the credentials of context {self.context}; log in again")
        if status in (429, 502, 503, 504):
            return _unreachable(self._chosen, message)
        # Admission control also answers 403, for an object that nobody may create.
        if status == 403 and " cannot " in message and "User " in message:
            return Forbidden(status, message)
        return ApiError(status, message)


def unless_forbidden(read: Callable[[], Any], default: Any) -> Any:
    """The result of `read`, or `default` if the user may not see it or the cluster has no such API."""
    try:
        return read()
    except (Forbidden, NotServed):
        return default
