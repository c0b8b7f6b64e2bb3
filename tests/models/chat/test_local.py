import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lineal.methods.errors import InputError
from lineal.models.chat.client import open_chat
from lineal.models.chat.replies import Request
from lineal.recipes.chat import ChatSettings

TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}{% if enable_thinking is false %}f{% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    words = Tokenizer(models.WordLevel({word: id for id, word in enumerate(["<end>", *"abcdefg"])}, "g"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=8, eos_token_id=0, max_position_embeddings=32, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def chat(folder, **changes):
    return open_chat(ChatSettings(**{"model": str(folder), "max_tokens": 6, "temperature": 1} | changes))


def test_a_reply_depends_on_its_own_seed_alone_and_is_judged_like_an_endpoints(folder):
    requests = [Request.of("a b c", seed) for seed in range(24)]
    state = torch.get_rng_state()
    replies = [reply for _, reply in chat(folder).complete(requests)]
    assert torch.equal(state, torch.get_rng_state())
    assert [reply for _, reply in chat(folder).complete(requests[:-4:-1])] == replies[:-4:-1]
    assert {reply.rejection for reply in replies} == {None, "empty", "cut_off"}
    for reply in replies:
        assert reply.prompt_tokens == 3
        assert reply.completion_tokens == len(reply.text.split()) + (reply.finish_reason == "stop")


def test_thinking_off_reaches_the_template_and_a_long_prompt_is_refused_alone(folder):
    replies = dict(chat(folder, thinking_off=True).complete([Request.of("a " * 30, 0), Request.of("a", 0)]))
    assert (replies[0].rejection, replies[1].prompt_tokens) == ("refused", 2)


def test_a_folder_is_pinned_by_content_and_its_faults_are_named(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "moved")
    chat(copy).check()
    assert chat(copy).identity == chat(folder).identity != chat(folder, temperature=0).identity
    with pytest.raises(InputError, match="Lower max_tokens"):
        chat(copy, max_tokens=32).check()
    (copy / "model.safetensors").write_bytes(b"damaged")
    assert chat(copy).identity != chat(folder).identity
    with pytest.raises(InputError, match="cannot be loaded"):
        list(chat(copy).complete([Request.of("a", 0)]))
    for name, message in [("model.safetensors", "no weights"), ("chat_template.jinja", "no chat template")]:
        (copy / name).unlink()
        with pytest.raises(InputError, match=message):
            chat(copy).check()
    with pytest.raises(InputError, match="cannot be loaded"):
        chat(tmp_path / "absent").check()


def test_a_template_that_prints_the_date_gets_a_fixed_one(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "dated")
    template = "{% if strftime_now('%d %B %Y') == '01 January 2026' %}a b{% else %}a{% endif %}"
    (copy / "chat_template.jinja").write_text(template)
    assert next(chat(copy).complete([Request.of("a", 0)]))[1].prompt_tokens == 2
