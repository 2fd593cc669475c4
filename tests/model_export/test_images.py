import base64
import io
import json
import select
import shutil
import socket
import struct
import zlib

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model
from tests.checkpoints import scramble
from tests.servers import serve

LABELS = ["tabby, tabby cat", "crane", "crane"]
RNG = np.random.default_rng(5)
PICTURES = [
    Image.fromarray(RNG.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(size)
    for size in ((60, 40), (24, 16), (9, 70))
]
PICTURE = PICTURES[0]


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(file):
    return base64.b64encode(file).decode()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Nothing is square, and no two colours are scaled alike, so a mix-up shows."""
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.ViTConfig(
        **sizes,
        num_hidden_layers=2,
        image_size=(16, 24),
        patch_size=(8, 4),
        id2label=dict(enumerate(LABELS)),
    )
    scramble(transformers.ViTForImageClassification(config)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(
        size={"height": 16, "width": 24},
        resample=3,
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return import_model(checkpoint, tmp_path_factory.mktemp("models") / "pictures").folder.parent


@pytest.fixture(scope="module")
def answer(model):
    """Gives an image's probabilities in fp32, whose bits change with any one pixel."""
    loaded = seqserve.load(model, precision="fp32")
    return lambda image: loaded.classify([image])["predictions"][0]["probabilities"]


def test_fp32_agrees_with_transformers(checkpoint, model):
    inputs = transformers.ViTImageProcessorPil.from_pretrained(checkpoint)(
        PICTURES, return_tensors="pt"
    )
    with torch.no_grad():
        logits = transformers.ViTForImageClassification.from_pretrained(checkpoint)(**inputs).logits
    answers = seqserve.load(model, precision="fp32").classify(PICTURES)["predictions"]
    names = "tabby, tabby cat", "crane (1)", "crane (2)"
    found = [[answer["probabilities"][name] for name in names] for answer in answers]
    np.testing.assert_allclose(found, logits.softmax(1), atol=1e-5)


def test_the_service_answers_as_python_does(model):
    files = [encoded(saved(each)) for each in PICTURES]
    loaded = seqserve.load(model, precision="int8")
    alone = [loaded.classify([each])["predictions"][0] for each in PICTURES]
    with serve(model.parent, "--precision", "int8") as server:
        items = [{"image": files[0], "id": "a"}, *files[1:]]
        reply = server.client.post("/classify", json={"images": items}).json()
        assert reply["predictions"] == [{"id": "a"} | alone[0], *alone[1:]]
        refused = server.client.post("/classify", json={"images": [files[0], "bm90IGl0"]})
        assert refused.status_code == 422
        assert refused.json()["detail"].startswith("images[1]: the file is not an image")


def test_a_folder_for_each_class_is_scored(model, tmp_path):
    for name, picture in zip(["Tabby_cat/a.PNG", "crane (1)/b.png"], PICTURES, strict=False):
        (tmp_path / name).parent.mkdir()
        picture.save(tmp_path / name)
    (tmp_path / "Tabby_cat" / "._a.png").write_bytes(b"a resource fork")
    rows = seqserve.load(model).backtest(tmp_path)
    assert rows.actual.tolist() == ["tabby, tabby cat", "crane (1)"]
    assert rows.id.tolist() == ["Tabby_cat/a.PNG", "crane (1)/b.png"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"num_channels": 1}, "num_channels=1"),
        ("config.json", {"qkv_bias": False}, "qkv_bias=False"),
        ("config.json", {"patch_size": 0}, "lacks a valid setting"),
        ("preprocessor_config.json", {"image_mean": [0.5, 0.5]}, "lacks a valid setting"),
        ("preprocessor_config.json", {"do_center_crop": True}, "do_center_crop=True"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 16}}, "shortest_edge"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(checkpoint, tmp_path, file, change, message):
    path = shutil.copytree(checkpoint, tmp_path / "vit") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        import_model(path.parent, tmp_path / "out")


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(np.asarray(PICTURE), id="array"),
        pytest.param(saved(PICTURE, "BMP"), id="bmp"),
        pytest.param(saved(PICTURE, "TIFF"), id="tiff"),
        pytest.param(saved(PICTURE, "WEBP", lossless=True), id="webp"),
        pytest.param(saved(PICTURE.convert("RGBA")), id="opaque"),
        pytest.param(turned(), id="exif"),
        pytest.param("data:image/png;base64," + encoded(saved(PICTURE)), id="data URL"),
        pytest.param(base64.encodebytes(saved(PICTURE)).decode(), id="wrapped"),
        pytest.param(base64.urlsafe_b64encode(saved(PICTURE)).decode().rstrip("="), id="URL-safe"),
    ],
)
def test_every_form_gives_the_same_pixels(answer, source):
    assert answer(source) == answer(PICTURE)


def test_one_level_of_one_pixel_shows_in_the_answer(answer):
    pixels = np.array(PICTURES[1])  # of the model's own size
    pixels[5, 7, 1] ^= 1
    assert answer(pixels) != answer(PICTURES[1])


def test_deep_and_transparent_files_look_as_in_a_viewer(answer):
    grey = PICTURE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert answer(saved(deep)) == answer(grey)
    assert answer(saved(Image.new("RGBA", (5, 5)))) == answer(Image.new("RGB", (5, 5), "white"))


def save_mirror(folder, size):
    """Saves a ViT whose logits are the pixels over 255 and then a zero, but for a common shift.

    Its norms are linear, since their epsilon is huge. The class token takes the mean of itself and
    the one patch.
    """
    shape, width, gain = size[::-1], 3 * size[0] * size[1] + 1, 1e4
    sizes = {"hidden_size": width, "num_labels": width, "image_size": shape, "patch_size": shape}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=1, intermediate_size=1
    )
    config.layer_norm_eps, same = gain**2, torch.eye(width)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        tensor.fill_(gain if "layernorm" in name and name.endswith("weight") else 0)
        if name.endswith(("value.weight", "attention.output.dense.weight", "classifier.weight")):
            tensor += same
        if name.endswith("projection.weight"):
            tensor += 2 * same[:, :-1].view(width, *shape, 3).movedim(3, 1)
    save_file(weights, folder / "model.safetensors")
    size = {"height": shape[0], "width": shape[1]}
    transformers.ViTImageProcessorPil(size=size, do_normalize=False).save_pretrained(folder)


def test_a_large_jpeg_looks_as_in_a_viewer(tmp_path):
    save_mirror(tmp_path, size := (6, 4))
    mirror = seqserve.load(import_model(tmp_path, tmp_path / "model").folder, precision="fp32")

    def read_pixels(image):
        odds = mirror.classify([image])["predictions"][0]["probabilities"]
        logits = np.log([odds[f"LABEL_{number}"] for number in range(len(odds))])
        return 255 * (logits[:-1] - logits[-1])

    expected = np.ravel(PICTURE.resize(size, Image.Resampling.BILINEAR))
    assert read_pixels(PICTURE) == pytest.approx(expected, abs=0.1)
    for mode in ("RGB", "CMYK"):
        large = saved(PICTURE.resize((1200, 800)).convert(mode), "JPEG")
        assert np.abs(read_pixels(large) - expected).mean() < 2


def claiming(width, height):
    """A small PNG file whose header states this size."""
    file = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "not an image"),
        (7, "takes a file in base64"),
        (np.zeros((3, 8, 8), np.float32), "takes uint8"),
        (saved(PICTURE, "PPM"), "not an image"),
        (saved(PICTURE)[:200], "cannot be read"),
        (claiming(9000, 8000), "9,000 by 8,000 pixels"),
        (claiming(60_000, 60_000), "over 64,000,000 pixels"),
        (claiming(1, 70_000), "65,535 a side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_a_message(answer, source, message):
    with pytest.raises(InputError, match=message):
        answer(source)


def test_a_url_is_never_opened(answer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(InputError, match="no URL or path is opened"):
            answer(f"http://127.0.0.1:{server.getsockname()[1]}/cat.png")
        assert not select.select([server], [], [], 0)[0]


@pytest.mark.parametrize("size", [(12, 24), (12, 12)], ids=["oblong", "one window at the end"])
def test_swin_agrees_with_transformers(tmp_path, size):
    sizes = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 3}
    config = transformers.SwinConfig(
        **sizes, image_size=size, patch_size=2, use_absolute_embeddings=size == (12, 12)
    )
    (reference := scramble(transformers.SwinForImageClassification(config))).save_pretrained(
        tmp_path
    )
    processor = transformers.ViTImageProcessorPil(size={"height": size[0], "width": size[1]})
    processor.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = reference(**processor(PICTURES, return_tensors="pt")).logits.softmax(1)[:, 0]
    import_model(tmp_path, tmp_path / "model")
    answers = seqserve.load(tmp_path / "model", precision="fp32").classify(PICTURES)["predictions"]
    found = [each["probabilities"]["LABEL_0"] for each in answers]
    assert found == pytest.approx(expected.tolist(), abs=1e-5)
