"""Wheels of the training libraries. Tests read their source; nothing installs them."""

import zipfile

import pytest

from support import ROOT


def wheel(name, version):
    found = sorted((ROOT / ".tools/wheels").glob(f"{name.replace('-', '_')}-{version}-*.whl"))
    if not found:
        pytest.fail(f"the {name} {version} wheel is missing; run `make setup`")
    return zipfile.ZipFile(found[0])
