"""Fine-tunes the policy on demonstrations, which are tokenised exactly as rollouts are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lineal.methods.errors import InputError
from lineal.methods.policy.agents import Message, Tool
from lineal.models.adapters import merged, with_adapters
from lineal.models.agreement import check_decoder
from lineal.models.decoders import CHAT_TEMPLATE, Decoder, build_decoder, context_length
from lineal.models.distributed import is_main_process
from lineal.models.policy.renderer import Renderer
from lineal.models.supervised import TokenObjective, Tokens
from lineal.models.templates import THOUGHT
from lineal.models.tool_templates import TOOL_TEMPLATE
from lineal.models.training import NO_HOOKS, Hooks, Trained, train
from lineal.recipes.models import DecoderSettings, TrainSettings
from lineal.recipes.policy import LoraSettings


@dataclass(frozen=True)
class WarmStart:
    decoder: DecoderSettings
    training: TrainSettings
    lora: LoraSettings | None
    context_tokens: int
    seed: int
    tools: Sequence[Tool] = ()


def demonstration_tokens(renderer: Renderer, messages: Sequence[Message], limit: int) -> Tokens | None:
    """As many whole turns as fit in `limit` tokens, with the loss on the replies.

    A reply with the weight 0 is context only. None if no other reply fits.
    """
    taught = [message.get("weight", 1) != 0 for message in messages if message["role"] == "assistant"]
    ids: list[int] = []
    learnt: list[bool] = []
    end = 0
    for turn, is_taught in zip(renderer.turns(messages), taught, strict=True):
        ids += [*turn.context, *turn.reply]
        learnt += [False] * len(turn.context) + [is_taught] * len(turn.reply)
        if is_taught and len(ids) <= limit:
            end = len(ids)
    return Tokens(ids[:end], learnt[:end]) if end else None


def _has_reasoning(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "assistant" and THOUGHT in message["content"] for message in messages)


def warm_start(
    plan: WarmStart, conversations: Sequence[Sequence[Message]], into: Path, hooks: Hooks = NO_HOOKS
) -> Trained:
    """Saves an ordinary Hugging Face folder. A named model with no conversations is saved as it is.

    For several processes, call it from a function given to `distributed.run_in_processes`.
    """
    texts = (message["content"] for messages in conversations for message in messages)
    decoder = build_decoder(plan.decoder, plan.seed, texts)
    if plan.decoder.name is not None:
        check_decoder(decoder.model, plan.decoder.name)
    if THOUGHT in decoder.tokenizer.get_chat_template() and any(map(_has_reasoning, conversations)):
        decoder.start_thinking()
    if plan.tools and isinstance(template := decoder.tokenizer.chat_template, str):
        # Lineal's own template is saved in the form that has tools, so that a server renders them too.
        decoder.tokenizer.chat_template = template.replace(CHAT_TEMPLATE, TOOL_TEMPLATE)
    renderer = Renderer(decoder, plan.tools)
    decoder.stop_at(renderer.end_of_turn)
    limit = min(plan.context_tokens, context_length(decoder.model))
    examples = [
        found for messages in conversations if (found := demonstration_tokens(renderer, messages, limit))
    ]
    if conversations and not examples:
        raise InputError(
            f"No demonstration has a reply to learn within its first {limit} tokens. Raise the recipe's "
            "context_tokens (and decoder.context for a new decoder), or check the replies' weights."
        )
    model = with_adapters(decoder.model, plan.lora, plan.seed)
    settings = plan.training if examples else plan.training.model_copy(update={"steps": 0})
    trained = train(TokenObjective(model), examples, settings, plan.seed, hooks=hooks)
    if is_main_process():
        Decoder(merged(model, plan.lora), decoder.tokenizer).save(into)
    return trained
