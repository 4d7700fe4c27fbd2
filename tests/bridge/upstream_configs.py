"""Runs in Megatron-Bridge's environment. Reads argument lists as JSON lines, and writes each one's --dryrun config.

Usage: upstream_configs.py CHECKOUT OUT_FOLDER
"""

import contextlib
import json
import os
import sys
import types

checkout, out = sys.argv[1:]
os.environ["RANK"] = "0"
sys.path.insert(0, f"{checkout}/scripts/performance")
if prelude := os.environ.get("PILOTHOUSE_TEST_BRIDGE_PRELUDE"):
    sys.path.insert(0, os.path.dirname(prelude))
    __import__(os.path.basename(prelude).removesuffix(".py"))

import run_script  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():
    torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=10, minor=0, name="NVIDIA B200")
for number, line in enumerate(sys.stdin):
    sys.argv = ["run_script.py", *json.loads(line), "--dryrun", "--save_config_filepath", f"{out}/{number}.yaml"]
    with contextlib.suppress(Exception, SystemExit):  # a preset that cannot be built leaves no file
        run_script.main()
