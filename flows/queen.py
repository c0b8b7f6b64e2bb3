"""Queen: round 0 makes Pawn-1, and each later round distils one ply of search into the next checkpoint."""

from typing import Any

from lineal.db.locks import Claim
from lineal.flows.method import Component, RoundResult
from lineal.methods.hashing import content_hash
from lineal.recipes.queen import QueenRecipe
from lineal.tasks.queen.estimates import estimates
from lineal.tasks.queen.inputs import own_roots, pinned_inputs, shard_count, starts, trains_expert


def components(recipe: QueenRecipe, number: int) -> list[Component]:
    return [Component(*pin) for pin in pinned_inputs(recipe, number)]


def estimate(recipe: QueenRecipe) -> dict[str, Any]:
    return estimates(recipe)


# The rounds import their tasks late, so that bad input is refused without waiting for torch and Prefect.


def first_round(claim: Claim) -> RoundResult:
    from lineal.flows.shards import free_gpus, run_shards
    from lineal.tasks.queen import mining, sampling, training

    _, recipe = sampling.queen_round(claim)
    sampling.hold_out(claim)
    if recipe.start:
        return _evaluated(claim, training.import_start(claim), content_hash())

    # 1. The expert that reads the board.
    if trains_expert(recipe):
        shards = shard_count(
            sampling.draw_positions(claim, "expert", recipe.expert.positions), recipe.round.shard
        )
        run_shards(mining.label_shard, claim, "labels", shards, title="Shards labelled for the expert")
    free_gpus()
    encoder = training.make_encoder(claim)

    # 2. The teacher's explanations. They come before the curriculum, since a new tokenizer learns from them.
    shards = shard_count(
        sampling.draw_positions(claim, "roots", recipe.seeding.positions), recipe.round.shard
    )
    run_shards(mining.teach_shard, claim, "roots", shards, title="Shards explained by the teacher")
    dataset = mining.close_dataset(claim)

    # 3. The curriculum, each stage from the best weights of the one before.
    free_gpus()
    checkpoint = None
    for stage in recipe.curriculum.stages:
        sampling.draw_positions(
            claim, "curriculum", recipe.curriculum.positions + recipe.curriculum.validation
        )
        checkpoint = training.train_stage(claim, stage, checkpoint, encoder)

    # 4. Seeding.
    return _evaluated(claim, training.train_first(claim, checkpoint, encoder), dataset)


def next_round(claim: Claim) -> RoundResult:
    from lineal.flows.shards import free_gpus, run_shards
    from lineal.tasks.queen import mining, own_games, sampling, training

    _, recipe = sampling.queen_round(claim)

    # 1. Sample.
    own = own_roots(recipe)
    positions = sampling.draw_positions(claim, "roots", recipe.round.roots - own)
    if own:
        run_shards(
            own_games.play_shard,
            claim,
            "own games",
            shard_count(*starts(recipe)),
            title="Shards of own games",
        )
        positions = own_games.draw_from_games(claim)

    # 2 to 5. Generate, recurse, merge, filter.
    run_shards(
        mining.mine_shard, claim, "roots", shard_count(positions, recipe.round.shard), title="Shards mined"
    )
    dataset = mining.close_dataset(claim)

    # 6. Train.
    free_gpus()
    return _evaluated(claim, training.train_next(claim), dataset)


def _evaluated(claim: Claim, checkpoint: int, dataset: str) -> RoundResult:
    from lineal.flows.shards import run_shards
    from lineal.tasks.queen import evaluation

    run_shards(
        evaluation.answer_shard,
        claim,
        "answers",
        evaluation.evaluation_shards(claim),
        checkpoint,
        title="Held-out shards explained",
    )
    evaluation.grade_answers(claim)
    return RoundResult(checkpoint, dataset)
