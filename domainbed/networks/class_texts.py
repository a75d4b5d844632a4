"""A classifier from the classes' names alone, by the text tower of an image-text backbone."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional as F

from domainbed.errors import DomainBedError, note, suggestion
from domainbed.hparams.defaults import PROMPT
from domainbed.networks import hugging_face

_MOST_TEXTS = 100_000


def check_prompts(prompts: Sequence[str]) -> None:
    for prompt in prompts:
        if "{}" not in prompt:
            raise DomainBedError(
                f'the prompt "{prompt}" needs {{}} for the name of the class, as in "{PROMPT}".'
            )


def class_texts(labels: Sequence[str], given: Mapping[str, str]) -> list[str] | None:
    """What to call each class, or None if the labels are codes such as 3, B, class_1 or n01440764."""
    for label in sorted(given.keys() - set(labels)):
        raise DomainBedError(f"--class_texts names {label}, which is not a class.{suggestion(label, labels)}")
    # Folders are often numbered, as in 001.Black_footed_Albatross.
    own = [re.sub(r"^\d+[._-]", "", label).replace("_", " ").strip() for label in labels]
    texts = [given.get(label, text).lower() for label, text in zip(labels, own)]
    letters = {re.sub(r"[\W\d]", "", text) for text in texts}
    words = [each for each in letters if len(each) > 1 or not each.isascii()]
    if not given and len(words) <= max(1, len(labels) / 2):
        return None
    for label, text in zip(labels, texts):
        if label not in given and given and not re.search(r"[^\W\d]", text):
            raise DomainBedError(f"--class_texts leaves out the class {label}, whose label says nothing.")
        if label in given and texts.count(text) > 1:
            raise DomainBedError(f'--class_texts calls two classes "{text}": give each its own words.')
    return texts


def text_head(backbone: str, texts: Sequence[str] | None, prompts: Sequence[str]) -> Tensor | None:
    """(class, feature). Its products with an image's unit features are the backbone's own logits."""
    check_prompts(prompts)
    if texts is None or not hugging_face.has_tokenizer(backbone):
        why = "the classes' names say nothing" if texts is None else f"{backbone} has no tokenizer"
        note(f"{why}, so there is no head from text, and training starts from random weights.")
        return None
    if len(texts) * len(prompts) > _MOST_TEXTS:
        raise DomainBedError(f"classes times prompts may be at most {_MOST_TEXTS:,}: give fewer prompts.")
    sentences = [prompt.replace("{}", text) for text in texts for prompt in prompts]
    vectors, scale = hugging_face.embed_texts(backbone, sentences)
    return scale * F.normalize(vectors.view(len(texts), len(prompts), -1).mean(1), dim=1)
