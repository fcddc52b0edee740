"""A tiny LLaVA with seeded random weights, and images for it."""

import base64
import io
import random
import re

from rig.engine import SMOL

_IMAGE_PIXELS, _PATCH_PIXELS = 64, 8
_TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4, "initializer_range": 0.1}


def save(folder, seed=0):
    import torch
    import transformers as hf
    from safetensors.torch import load_file, save_file

    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    square = {"height": _IMAGE_PIXELS, "width": _IMAGE_PIXELS}
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": _IMAGE_PIXELS}, crop_size=square),
        tokenizer,
        patch_size=_PATCH_PIXELS,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(
            image_size=_IMAGE_PIXELS, patch_size=_PATCH_PIXELS, **_TOWER
        ),
        text_config=hf.LlamaConfig(
            vocab_size=len(tokenizer), architectures=["LlamaForCausalLM"], **_TOWER
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(seed)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the vision tower's weights under the names that published checkpoints have.
    file, tower = folder / "model.safetensors", r"^vision_tower\.(?!vision_model)"
    weights = load_file(file).items()
    save_file({re.sub(tower, "vision_tower.vision_model.", k): v.clone() for k, v in weights}, file)
    return folder


def image(seed):
    """A chat message's part with an image of noise."""
    from PIL import Image

    noise = random.Random(seed).randbytes(3 * _IMAGE_PIXELS**2)
    file = io.BytesIO()
    Image.frombytes("RGB", (_IMAGE_PIXELS, _IMAGE_PIXELS), noise).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
