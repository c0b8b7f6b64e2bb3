"""The tokenizer and chat template of a new decoder."""

import re
from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

END = "<|end|>"
MARKERS = (END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def train_tokenizer(
    texts: Iterable[str], size: int, *, tokens: Sequence[str] = (), phrases: bool = False
) -> PreTrainedTokenizerBase:
    """Byte-level BPE, so it writes any text. The same texts, in any order, give the same tokenizer.

    `tokens` are added whole, after the `size` learned ones. A digit is always a token of its own, so that
    numbers which training never showed are no strangers.
    """
    tokenizer = Tokenizer(models.BPE())
    splits: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Digits(individual_digits=True)]
    if phrases:
        splits.append(pre_tokenizers.Split(Regex(r"\n|(?<=[.:;,]) (?=.)"), "merged_with_next"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not phrases)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        show_progress=False,
        special_tokens=list(MARKERS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    whole = re.compile("|".join(map(re.escape, (*MARKERS, *tokens))))
    tokenizer.train_from_iterator((part for text in texts for part in whole.split(text) if part), trainer)
    tokenizer.add_tokens(list(tokens))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        pad_token=END,
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
    )
