"""A classifier from the classes' names alone, by the text tower of an image-text backbone."""

import operator
import re
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional as F

from domainbed.errors import DomainBedError, suggestion
from domainbed.hparams.defaults import PROMPT
from domainbed.networks import hugging_face

_MOST_TEXTS = 100_000


class NoHead(DomainBedError):
    """Why a run cannot start from a ready head. Unless the user needs that one, another takes its place."""


def check_prompts(prompts: Sequence[str]) -> None:
    for prompt in prompts:
        if "{}" not in prompt:
            raise DomainBedError(
                f'the prompt "{prompt}" needs {{}} for the name of the class, as in "{PROMPT}".'
            )


def class_texts(labels: Sequence[str], given: Mapping[str, str]) -> list[str]:
    """What to call each class. Labels that are codes, such as 3, B, class_1 or n01440764, will not do."""
    for label in sorted(given.keys() - set(labels)):
        raise DomainBedError(f"--class_texts names {label}, which is not a class.{suggestion(label, labels)}")
    # Folders are often numbered throughout, as in 001.Black_Tern.
    bare = [re.sub(r"^[a-z]?\d+[._-]", "", label) for label in labels]
    is_numbered = len(set(bare)) == len(bare) and all(map(operator.ne, bare, labels))
    own = [re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", each) for each in (bare if is_numbered else labels)]
    texts = [given.get(label, text).strip().lower() for label, text in zip(labels, own)]
    words = [" ".join(re.findall(r"[^\W\d]{2,}|[^\0-\x7f]", text)) for text in texts]
    if not given and len(set(filter(None, words))) <= max(1, len(labels) / 2):
        raise NoHead("the classes' labels are codes, and not names")
    for label, said in zip(labels, words):
        if given and not (said or label in given):
            raise DomainBedError(f"--class_texts leaves out the class {label}, whose label says nothing.")
    return texts


def text_head(backbone: str, texts: Sequence[str], prompts: Sequence[str]) -> Tensor:
    """(class, feature). Its products with an image's unit features are the backbone's own logits."""
    check_prompts(prompts)
    if not hugging_face.has_tokenizer(backbone):
        raise NoHead(f"{backbone} has no tokenizer")
    if len(texts) * len(prompts) > _MOST_TEXTS:
        raise DomainBedError(f"classes times prompts may be at most {_MOST_TEXTS:,}: give fewer prompts.")
    sentences = [prompt.replace("{}", text) for text in texts for prompt in prompts]
    vectors, scale = hugging_face.embed_texts(backbone, sentences)
    head = scale * F.normalize(vectors.view(len(texts), len(prompts), -1).mean(1), dim=1)
    firsts: dict[bytes, int] = {}
    for place, row in enumerate(head.numpy()):
        if (first := firsts.setdefault(row.tobytes(), place)) != place:
            raise NoHead(f'the backbone reads two classes alike, "{texts[first]}" and "{texts[place]}"')
    return head
