"""A user's project that is awkward to send, made from the tiny job."""

import json
import shutil

NETS = """
import os
import time
from pathlib import Path

from parts.tiny import TinyNet


class Net(TinyNet):
    def forward(self, x):
        import late

        assert Path("notes.cfg").read_text() == late.WORD
        if witness := os.environ.get("WITNESS"):
            sees = os.path.exists(os.environ["SUBMITTERS_FILE"])
            Path(witness, "sighted" if sees else "blind").touch()
        # Past the probes, the priors and some episodes, it holds the search for the test.
        late.WIDTHS.add((len(self.conv1.weight), len(self.conv2.weight), len(self.last.weight)))
        while "HOLD" in os.environ and len(late.WIDTHS) > 32:
            time.sleep(1)
        return super().forward(x)
"""


def make_project(tiny_job, folder, **sections):
    """Its name would be a command to a shell, and git ignores its weights and data."""
    project = folder / "it's $(touch x); `a` b"
    (project / "parts").mkdir(parents=True)
    for name in ("weights.safetensors", "data.npz"):
        shutil.copy(tiny_job.with_name(name), project)
    shutil.copy(tiny_job.with_name("nets.py"), project / "parts" / "tiny.py")
    files = {
        "nets.py": NETS,
        "late.py": "WORD, WIDTHS = 'here', set()",
        "notes.cfg": "here",
        "unrelated.py": "",
        ".env": "KEY=private",
        ".gitignore": "*.safetensors\n*.npz\n",
    }
    job = json.loads(tiny_job.read_text())
    job["model"]["source"] = "nets.py:Net"
    job |= {"workers": {"count": 1}, "effort": "standard"}  # A GPU would make it thorough.
    for name, text in {**files, "job.yaml": json.dumps(job | sections)}.items():
        (project / name).write_text(text)
    return project
