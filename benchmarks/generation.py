"""Explanations a second through Lineal's decoding, over `transformers.generate`.

Both decode greedily from the same Queen model, whose bridge is open, with the same prompts, boards and batch
limit, and their tokens are compared. The baseline also gets each board's keys and values only once. Untrained
models don't stop by themselves, so both end each reply at the same given length, drawn from a log-normal.
Much of the gain depends on that spread, so the ratio at equal lengths is reported too.
"""

import argparse
import json
import math
import random
import statistics
import time

import chess
import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from lineal.models.conditioning import attached
from lineal.models.decoding import Request, generate
from lineal.models.queen.encoder import build_encoder
from lineal.models.queen.model import QueenModel
from lineal.models.weights import default_device
from lineal.recipes.models import BridgeSettings, DecoderSettings, EncoderSettings, SamplingSettings

# Decoder, bridge, batch limit, replies, their median length, and timings of each side.
CASES = {
    "small": (DecoderSettings(), BridgeSettings(every=1), 64, 512, 96, 3),
    "smollm2": (
        DecoderSettings(name="HuggingFaceTB/SmolLM2-135M-Instruct"),
        BridgeSettings(heads=9),
        16,
        64,
        48,
        1,
    ),
}


class Lengths(StoppingCriteria):
    def __init__(self, totals):
        self.totals = totals

    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= self.totals


def positions(count, rng):
    board, fens = chess.Board(), []
    while len(fens) < count:
        board.push(rng.choice(list(board.legal_moves)))
        fens.append(board.fen())
        if board.is_game_over() or board.ply() > 80:
            board.reset()
    return fens


def ours(model, fens, lengths, batch):
    requests = [
        Request(model.prompt_ids(fen), 0, n, context=fen) for fen, n in zip(fens, lengths, strict=True)
    ]
    greedy = SamplingSettings(temperature=0, batch=batch)
    return [reply.tokens for reply in generate(model.language, requests, greedy, (), conditioner=model)]


@torch.inference_mode()
def baseline(model, fens, lengths, batch):
    replies, device = [], model.language.device
    for begin in range(0, len(fens), batch):
        part, limits = fens[begin : begin + batch], lengths[begin : begin + batch]
        ids = torch.tensor([model.prompt_ids(fen) for fen in part], device=device)
        with attached(model.language, model.blocks(), model.condition(part)):
            output = model.language.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=max(limits),
                stopping_criteria=StoppingCriteriaList([Lengths(ids.shape[1] + ids.new_tensor(limits))]),
            )
        replies += [row[:n] for row, n in zip(output[:, ids.shape[1] :].tolist(), limits, strict=True)]
    return replies


def compare(model, fens, lengths, batch, repeats):
    seconds, replies = {ours: [], baseline: []}, {}
    for _ in range(repeats):
        for side in seconds:
            started = time.perf_counter()
            replies[side] = side(model, fens, lengths, batch)
            seconds[side].append(time.perf_counter() - started)
    fast, slow = statistics.median(seconds[ours]), statistics.median(seconds[baseline])
    same = sum(a == b for a, b in zip(replies[ours], replies[baseline], strict=True))
    # Sums in another order can turn a near tie. More than a few would be a fault.
    if same < 0.97 * len(fens):
        raise SystemExit(f"Only {same} of {len(fens)} replies are the baseline's.")
    return {
        "replies": len(fens),
        "same_text": same,
        "distinct_texts": len({tuple(reply[: min(lengths)]) for reply in replies[ours]}),
        "tokens": {"least": min(lengths), "mean": round(statistics.mean(lengths)), "most": max(lengths)},
        "per_second": round(len(fens) / fast, 2),
        "baseline_per_second": round(len(fens) / slow, 2),
        "ratio": round(slow / fast, 2),
    }


def measure(name, spread):
    decoder, bridge, batch, count, median, repeats = CASES[name]
    model = QueenModel.build(decoder, build_encoder(EncoderSettings()), bridge, 0).to(default_device())
    model.language.generation_config.eos_token_id = None
    for block in model.bridge.blocks:
        block.attention_gate.data.fill_(0.5)
        block.forward_gate.data.fill_(0.5)
    if model.new_decoder:  # It would repeat one token, and equal texts would then show little.
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and module is not model.language.lm_head:
                module.weight.data *= 2.5
    rng = random.Random(0)
    fens = positions(count, rng)
    # Even quantiles, since one lucky outlier in a small sample would hold up the baseline alone.
    deviations = [statistics.NormalDist().inv_cdf((place + 0.5) / count) for place in range(count)]
    lengths = [max(1, round(median * math.exp(spread * deviation))) for deviation in deviations]
    rng.shuffle(lengths)
    for side in (ours, baseline):
        side(model, fens[:batch], [2] * batch, batch)
    equal = compare(model, fens[:batch], [median] * batch, batch, repeats)
    return {
        "batch": batch,
        **compare(model, fens, lengths, batch, repeats),
        "ratio_at_equal_lengths": equal["ratio"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--spread", type=float, default=0.5, help="the deviation of the lengths' logarithm")
    options = parser.parse_args()
    results = {name: measure(name, options.spread) for name in ([options.only] if options.only else CASES)}
    ratio = min(result["ratio"] for result in results.values())
    setting = {"device": str(default_device()), "threads": torch.get_num_threads(), "spread": options.spread}
    print(json.dumps({**setting, **results, "ratio": ratio}))


if __name__ == "__main__":
    main()
