"""Small image models with random weights, saved as their libraries save them, and images to give them."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

MEAN, STD = [0.2, 0.5, 0.7], [0.5, 0.3, 0.1]  # of the `transformers` models
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 32, "patch_size": 8}


def save_transformer(folder, kind, **changes):
    """The whole model, with its text tower if it has one. Returns the image tower."""
    import transformers

    settings = (
        _VISION
        if "dinov2" in kind
        else {"vision_config": _VISION, "text_config": _TOWER | {"vocab_size": 8, "eos_token_id": 2}}
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **settings, **changes)
    ).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return getattr(model, "vision_model", model)


WORDS = ["<pad>", "<unk>", "</s>", "a", "photo", "of", "blue", "red"]


def save_image_text_model(folder, kind):
    """With a tokenizer that knows WORDS. Returns the whole model and the tokenizer."""
    import tokenizers
    import transformers

    save_transformer(folder, kind, **({"projection_dim": 12} if kind == "clip" else {}))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(8))), "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    model.logit_scale.data.fill_(3.0)
    model.save_pretrained(folder)
    return model, tokenizer


def save_timm(file, seed=0):
    """timm's `test_vit`, whose statistics are 0.5 throughout, for images of 32 pixels."""
    import timm

    torch.manual_seed(seed)
    model = timm.create_model("test_vit", img_size=32, num_classes=0).eval()
    save_file(model.state_dict(), file)
    return model


def write_images(folder, each=3, domains="abc"):
    """DOMAIN/CLASS/N.png, 32 pixels wide, of the classes blue and red. Returns the paths in the datasets' order."""
    random, paths = np.random.default_rng(0), []
    for domain in domains:
        for name, colour in {"blue": (0, 0, 150), "red": (150, 0, 0)}.items():
            (folder / domain / name).mkdir(parents=True)
            for number in range(each):
                paths.append(folder / domain / name / f"{number:02}.png")
                Image.fromarray((random.integers(100, size=(32, 32, 3)) + colour).astype(np.uint8)).save(
                    paths[-1]
                )
    return paths


def pixels(paths, mean, std):
    values = (np.stack([np.asarray(Image.open(path)) for path in paths]) / 255 - mean) / std
    return torch.from_numpy(values).float().permute(0, 3, 1, 2)
