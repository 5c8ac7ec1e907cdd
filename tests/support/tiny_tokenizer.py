"""A tokenizer for the small random models, whose 96 tokens are the words w0 to w95."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
MARKS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]


def _tokenizer(last_words=(), template=TEMPLATE):
    names = [*(f"w{i}" for i in range(96 - len(last_words))), *last_words]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens([name for name in last_words if name in MARKS])
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def save_tokenizer(folder):
    _tokenizer().save_pretrained(folder)
    return folder


def channel_tokenizer():
    """Its last words are those of gpt-oss's headers."""
    words = [*MARKS, "assistant", "analysis", "commentary", "final"]
    return _tokenizer(words, TEMPLATE + "{# <|channel|> #}")
