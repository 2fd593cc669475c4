"""Small files of labelled sequences, and copies of a model that expect them."""

import json
import shutil

import numpy as np
from scipy.io import savemat, wavfile

TS = "@problemName x\n@classLabel true up Down\n@data\n1,2,?,4:5,6,7,8:up\n1,2:3,4:down\n"
ARFF = "@relation x\n@attribute a numeric\n@attribute b real\n@attribute c {p,'q r'}\n@data\n"
ARFF += "1,2,p\n?,4,'q r'\n"
LONG = "id,time,x,y,label\nq,2,2,20,a\nr,1,3,30,b\nq,1,1,10,a\nr,2,4,40,b\n"


def copy_with(bundle, folder, **contract):
    """Copies a model, with these changes to the contract in its manifest."""
    shutil.copytree(bundle, folder, dirs_exist_ok=True)
    manifest = json.loads((file := folder / "1/manifest.json").read_text())
    manifest["contract"] |= contract
    file.write_text(json.dumps(manifest))
    return folder


def save_recording(path, signal):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".wav":
        wavfile.write(path, 8000, (signal * 32768).astype(np.int16))
    elif path.suffix == ".mat":
        savemat(path, {"X105_DE_time": signal[:, None], "X105RPM": 1797})
    elif path.suffix == ".npy":
        np.save(path, signal)
    else:
        rows = np.column_stack([np.arange(len(signal)) / 8000, signal])
        np.savetxt(path, rows, delimiter=",", header="time,level", comments="")
