"""An imported ViT beside `transformers`: agreement on a folder of images, and speed."""

from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import transformers
import typer
from PIL import Image

import seqserve
from seqserve.encoder.image import find_images

from .hardware import cpu_name
from .timing import Job, interleave


def main(
    source: Annotated[str, typer.Argument(metavar="HUB_ID|FOLDER")],
    model: Annotated[Path, typer.Argument(metavar="MODELS/NAME", help="Imported from it.")],
    images: Annotated[Path, typer.Argument(metavar="IMAGES", help="A folder of photographs.")],
    seconds: float = 8,
) -> None:
    """Compares logits on every image, then times one image on one thread, taking turns."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    pictures = [Image.open(images / file).convert("RGB") for file in find_images(images).ids]
    processor = transformers.ViTImageProcessorPil.from_pretrained(source)
    values = processor(pictures, return_tensors="pt")["pixel_values"]
    network = transformers.ViTForImageClassification.from_pretrained(source)
    expected = network(values).logits.numpy()

    jobs: dict[str, Job] = {"PyTorch fp32": partial(network, values[:1])}
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        halved = transformers.ViTForImageClassification.from_pretrained(
            source, dtype=torch.bfloat16
        )
        jobs["PyTorch bf16"] = partial(halved, values[:1].bfloat16())
    for precision in ("fp32", "int8"):
        ours = seqserve.load(model, device="cpu", precision=precision, threads=1)
        inputs = [rows.inputs for rows in ours.task.first_rows(pictures)]
        logits = np.concatenate([ours.session.run(each)["logits"] for each in inputs])
        error = np.abs(logits - expected).max() / np.abs(expected).max()
        same = (logits.argmax(1) == expected.argmax(1)).sum()
        print(f"{precision}: largest error {error:.2g}, same label for {same} of {len(logits)}")
        jobs[f"seqserve {precision}"] = partial(ours.session.run, inputs[0])

    times = interleave(jobs, seconds)
    print(cpu_name())
    for name, time in times.items():
        print(f"{name}: {1e3 * time:.0f} ms, {time / times['seqserve int8']:.2f} times INT8's")


if __name__ == "__main__":
    typer.run(main)
