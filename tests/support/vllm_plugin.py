"""What a process needs for vLLM to find the plugin of a checkout, which may not be installed."""

import os
import tomllib

from benchmarks.vllm_engines import OFFLINE
from tests.support.programs import ROOT

GROUP = "vllm.general_plugins"


def environment_with_plugin(folder):
    """Writes the metadata that pip would, from pyproject.toml."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    points = [f"{name} = {value}" for name, value in project["entry-points"][GROUP].items()]
    info = folder / "cudnn_attn-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{GROUP}]", *points, ""]))
    path = filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(path)}
