"""The keeper's program, as its pod sees it."""


def mount_program(deployment, configmap, folder):
    """Writes the ConfigMap's files under `folder`, at the paths that the Deployment's volume gives them."""
    volumes = {volume["name"]: volume for volume in deployment["spec"]["template"]["spec"]["volumes"]}
    for item in volumes["program"]["configMap"]["items"]:
        path = folder / item["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(configmap["data"][item["key"]])
