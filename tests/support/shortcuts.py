"""Work on the pod runtime that hundreds of tests would repeat, with the same result each time."""

import compileall
import functools
import shutil
from py_compile import PycInvalidationMode

from pilothouse.clients import helm
from pilothouse.local import container
from pilothouse.paths import CHART, RUNTIME

STUB = 'raise SystemExit("this chart has no runtime; give the test the fixture `whole_chart`")\n'


def leave_out_the_runtime(patch, folder):
    """Helm gets a copy of the chart with a stub for the runtime, whose files are half the cost of a render or install.

    A local run needs them, so it gets the chart itself.
    """
    light = shutil.copytree(CHART, folder / CHART.name, ignore=shutil.ignore_patterns(RUNTIME.name))
    stub = light / RUNTIME.relative_to(CHART)
    stub.mkdir()
    (stub / "__main__.py").write_text(STUB)
    template = helm.template

    def template_of_either(request, chart=None):
        runs_here = any('"embedded": true' in document for document in request.documents)
        return template(request, chart or (CHART if runs_here else helm.CHART))

    patch.setattr(helm, "CHART", light)
    patch.setattr(helm, "template", template_of_either)


def share_the_runtimes_bytecode(patch, folder):
    """Each local pod would compile its own copy. Python takes this bytecode only for a source with the same hash."""
    build = container.build

    @functools.cache
    def caches():
        shutil.copytree(RUNTIME, folder / RUNTIME.name, ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=1, invalidation_mode=PycInvalidationMode.CHECKED_HASH)
        return list(folder.rglob("__pycache__"))

    def build_with_bytecode(rendered, template, fields, pod_folder, out):
        built = build(rendered, template, fields, pod_folder, out)
        for cache in caches():
            if (link := pod_folder / "runtime" / cache.relative_to(folder)).parent.is_dir():
                link.symlink_to(cache)
        return built

    patch.setattr(container, "build", build_with_bytecode)
