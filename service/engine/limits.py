"""Limits on one request, checked from counts and shapes before any work."""

from collections.abc import Sequence
from typing import Any

from seqserve.core.errors import InputError, TooLargeError
from seqserve.core.items import Inputs
from seqserve.core.panel import Panel
from seqserve.routes.route import Options

MAX_REPLY_NUMBERS = 10_000_000
MAX_CHANNELS = 1_000_000  # over all items. Each costs a forecaster a run, however short it is
MAX_IMAGES = 128  # decoded, each is far larger than its file
MAX_IMAGE_BYTES = 16 * 2**20


def check_count(count: int, field: str, options: Options, limit: int) -> None:
    why = ""
    if (costly := options.item_limit) and costly[0] < limit:
        limit, why = costly[0], f" with `{costly[1]}`"
    if field == "images":
        limit = min(limit, MAX_IMAGES)
    if not 0 < count <= limit:
        got = f"over {limit:,}" if count else "no"
        refusal = TooLargeError if count else InputError
        raise refusal(f"{field}: got {got} items. A request{why} takes 1 to {limit:,}.")


def check_channels(pieces: Sequence[Inputs[Any]]) -> None:
    panels = (group for inputs in pieces for group in inputs.groups if isinstance(group, Panel))
    channels = sum(len(panel) * panel.values.shape[1] for panel in panels)
    if channels > MAX_CHANNELS:
        limit = f"The limit is {MAX_CHANNELS:,}. Split the request."
        raise TooLargeError(f"The items have {channels:,} channels in all. {limit}")


def check_reply(numbers: int) -> None:
    if numbers > MAX_REPLY_NUMBERS:
        limit = f"The limit is {MAX_REPLY_NUMBERS:,}. Split the request."
        raise TooLargeError(f"The reply would hold {numbers:,} numbers. {limit}")


def check_images(items: Sequence[object]) -> None:
    """Limits each file's bytes. The model's task decodes it, and limits its pixels."""
    for place, item in enumerate(items):
        file = item.get("image") if isinstance(item, dict) else item
        if isinstance(file, str | bytes):
            size = len(file) * 3 // 4 if isinstance(file, str) else len(file)
            if size > MAX_IMAGE_BYTES:
                limit = f"The limit is {MAX_IMAGE_BYTES:,}. Scale it down."
                raise TooLargeError(f"images[{place}]: the file has {size:,} bytes. {limit}")
