import codecs
import json
import os
import socket
import threading

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from operate_rig import FakeRun, rendered

from pilothouse.clients import kube, kube_config
from pilothouse.clients.kube_kinds import CONFIG_MAP, JOBSET, name_of
from pilothouse.clients.request import Target
from pilothouse.errors import PilothouseError
from support.commands import cli, free_port
from support.proxy import Proxy


def config(server, context="one", namespace=None, user=None):
    return {
        "current-context": context,
        "contexts": [{"name": context, "context": {"cluster": context, "user": context, "namespace": namespace}}],
        "clusters": [{"name": context, "cluster": {"server": server}}],
        "users": [{"name": context, "user": user or {"token": "s3cret"}}],
    }


def save(path, document):
    path.write_text(yaml.safe_dump(document))
    return path


def one_line_error(*words):
    result = cli(*words)
    assert result.code in (1, 2) and result.out == "" and result.err.count("\n") == 1 and "s3cret" not in result.err
    return result.err


@pytest.fixture
def no_sockets(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"connected to {address}"))


@pytest.mark.parametrize("command", ["doctor", "list", "status x", "logs x", "pause x", "resume x", "delete x"])
def test_without_a_kubeconfig_nothing_is_dialled(command, no_sockets):
    assert "no kubeconfig at /nonexistent/kubeconfig" in one_line_error(*command.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "names no cluster"),
        ("- a\n- b\n", "is not a kubeconfig"),
        ("contexts: 7\n", "`contexts` must be a list"),
        ("users:\n\t- name: a\n", "tab"),
        (yaml.safe_dump(config(None)), "has no server"),
        (yaml.safe_dump(config("https://127.0.0.1:1") | {"current-context": "two"}), "one of one"),
        (yaml.safe_dump(config("https://127.0.0.1:1", user={"client-key": "gone.key"})), "gone.key"),
        (yaml.safe_dump(config("https://127.0.0.1:1", user={"auth-provider": {"name": "gcp"}})), "gke-gcloud-auth"),
    ],
)
def test_an_unusable_kubeconfig_is_explained(tmp_path, text, expected, no_sockets):
    (tmp_path / "config").write_text(text)
    assert expected in one_line_error("list", "--kubeconfig", tmp_path / "config")


def test_the_first_file_decides_as_it_does_for_helm(tmp_path, monkeypatch):
    first = save(tmp_path / "a", config("https://127.0.0.1:1", "one", "team", {"client-key": "keys/a"}))
    second = save(tmp_path / "b", config("127.0.0.1:2", "two"))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, (tmp_path / "absent", first, second))))
    chosen = kube_config.choose(Target())
    assert (chosen.name, chosen.namespace, chosen.user) == ("one", "team", {"client-key": f"{tmp_path}/keys/a"})
    other = kube_config.choose(Target(context="two"))
    assert (other.cluster["server"], other.namespace) == ("https://127.0.0.1:2", "default")
    assert kube_config.choose(Target(namespace="mine")).namespace == "mine"


@pytest.mark.parametrize("encode", [lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")])
def test_a_kubeconfig_saved_on_windows_works(apiserver, tmp_path, encode):
    text = yaml.safe_dump(json.loads(apiserver.kubeconfig.read_text())).replace("\n", "\r\n")
    (tmp_path / "my config").write_bytes(encode(text))
    assert kube.connect(Target(kubeconfig=tmp_path / "my config")).version_of(JOBSET) == "v1alpha2"


KEYS = st.sampled_from([*config(""), "name", "context", "cluster", "user", "server", "exec", "command"])


@given(
    st.recursive(
        st.none() | st.integers() | KEYS, lambda t: st.lists(t, max_size=2) | st.dictionaries(KEYS, t, max_size=3)
    )
)
def test_any_shape_of_kubeconfig_is_read_or_refused(tmp_path_factory, tree):
    good = config("https://127.0.0.1:1")
    path = save(tmp_path_factory.getbasetemp() / "fuzzed-kubeconfig", good | tree if isinstance(tree, dict) else tree)
    try:
        assert "://" in kube_config.choose(Target(kubeconfig=path)).cluster["server"]
    except PilothouseError as error:
        assert str(path) in str(error)


def test_a_closed_port_is_one_line(tmp_path):
    server = f"https://127.0.0.1:{free_port()}"
    message = one_line_error("list", "--kubeconfig", save(tmp_path / "config", config(server)))
    assert f"cannot reach the cluster at {server}" in message and "refused" in message


def test_a_silent_cluster_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(kube, "CONNECT_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        path = save(tmp_path / "config", config(f"http://127.0.0.1:{silent.getsockname()[1]}"))
        assert "no answer in 0." in one_line_error("status", "x", "--kubeconfig", path)


def with_user(apiserver, tmp_path, user):
    document = json.loads(apiserver.kubeconfig.read_text())
    document["users"][0]["user"] = user
    return save(tmp_path / "config", document)


def plugin(tmp_path, body):
    (tmp_path / "plugin").write_text(f"#!/bin/sh\n{body}\n")
    (tmp_path / "plugin").chmod(0o700)
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "./plugin"}}


def test_a_plugin_is_asked_again_once_its_token_has_expired(apiserver, tmp_path):
    status = {"token": apiserver.tokens["admin"], "expirationTimestamp": "2020-01-01T00:00:00Z"}
    answer = {"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": status}
    user = plugin(tmp_path, f"echo >>'{tmp_path}/calls'; echo '{json.dumps(answer)}'")
    cluster = kube.connect(Target(kubeconfig=with_user(apiserver, tmp_path, user)))
    before = (tmp_path / "calls").stat().st_size
    assert cluster.get(JOBSET, "absent") is None
    assert (tmp_path / "calls").stat().st_size > before


def test_bad_credentials_are_named_and_never_shown(apiserver, tmp_path):
    for user, expected in (
        (plugin(tmp_path, "echo please log in >&2; exit 1"), "please log in"),
        ({"token": "s3cret"}, "refused the credentials"),
        ({"token": "s3cret\nmore"}, "that HTTP cannot carry"),
    ):
        assert expected in one_line_error("list", "--kubeconfig", with_user(apiserver, tmp_path, user))


@pytest.mark.parametrize("expires", [False, True])
def test_lists_are_read_to_their_last_page(apiserver, namespace, monkeypatch, expires):
    monkeypatch.setattr(kube, "PAGE", 2)
    for name in "abcde":
        apiserver.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}, namespace)
    with Proxy(apiserver) as proxy:
        proxy.intercept = lambda _, query: (410, {"message": "too old"}) if expires and "continue" in query else None
        found = kube.connect(Target(kubeconfig=proxy.kubeconfig, namespace=namespace)).items(CONFIG_MAP)
    assert list(map(name_of, found)) == list("abcde")
    assert sum("continue=" in path for path in proxy.requests) == (1 if expires else 2)


def test_a_watch_ends_at_the_change(apiserver, namespace):
    run = FakeRun(apiserver, namespace, rendered())
    cluster = kube.connect(Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    threading.Timer(0.2, run.end).start()
    cluster.wait_for_change(JOBSET, run.jobset, timeout_s=3600)
    assert run.read(run.jobset)["status"]["terminalState"] == "Completed"
