"""A prompt with images, made into a model's inputs by its own processor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor

from noria.checkpoint.hub import find_source
from noria.checkpoint.index import companion_files
from noria.errors import NoriaError, first_line
from noria.modeling.config import auto_classes, read_config
from noria.modeling.options import Options


def encode_with_images(
    name: str, options: Options, prompt: str, paths: Sequence[Path], raw: bool
) -> dict[str, Any]:
    """Runs before the model loads: bad input then costs no download, and memory is counted."""
    images, trusted = [_open(path) for path in paths], options.trust_remote_code
    source = find_source(name, options.revision, options.token)
    config, _ = read_config(source, trusted)
    if not (
        AutoModelForImageTextToText in auto_classes(config, trusted)
        or hasattr(config, "vision_config")
    ):
        raise NoriaError(f"{name} is a {config.model_type!r} model, which takes no images.")
    source.fetch(companion_files(source, trusted))
    try:
        processor = AutoProcessor.from_pretrained(source.folder, trust_remote_code=trusted)
        if templated := not raw and processor.chat_template is not None:
            content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
            turn = [{"role": "user", "content": content}]
            prompt = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        elif (mark := str(getattr(processor, "image_token", ""))) not in prompt:
            prompt = mark * len(images) + prompt
        first = processor.tokenizer.bos_token
        special = not (templated and first and prompt.startswith(first))
        inputs = dict(
            processor(
                text=[prompt], images=[images], add_special_tokens=special, return_tensors="pt"
            )
        )
    except Exception as error:  # each processor fails in its own way, and some need torchvision
        raise NoriaError(
            f"The processor of {name} cannot prepare the image: {first_line(error)}."
        ) from error
    if inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}:
        raise NoriaError(
            f"{name} has no image processor. Put its preprocessor files in the folder."
        )
    return inputs


def _open(path: Path) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise NoriaError("Images need Pillow. Install it with `pip install pillow`.") from None
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        problem = getattr(error, "strerror", None) or first_line(error)
        raise NoriaError(f"Cannot read the image {path}: {problem}. Give a PNG or JPEG.") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
