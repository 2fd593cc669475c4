"""Further versions of a tiny model, made without training."""

import json
import shutil

from seqserve.runtime.bundle import MANIFEST

WORSE = {"labels": ["square", "sine"]}  # of `series_bundle`: always wrong
MEDIOCRE = {"step_limit": 1}  # it sees too little of a wave


def add_version(model, version, source, **contract):
    """Copies version 1 of `source` in whole, with these changes to its contract."""
    folder = shutil.copytree(source / "1", model / ".copying")
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["contract"] |= contract
    (folder / MANIFEST).write_text(json.dumps(manifest))
    folder.rename(model / str(version))
