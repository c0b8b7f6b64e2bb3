"""Queen: round 0 makes Pawn-1, and each later round distils one ply of search into the next checkpoint.

The rounds import their tasks late, so that bad input is refused without waiting for torch and Prefect.
"""

from sqlalchemy import Connection

from lineal.db.locks import Claim
from lineal.db.queen import datasets
from lineal.flows.devices import advising
from lineal.flows.method import Funnel, RoundResult
from lineal.flows.queen_estimates import CURRICULUM, GENERATION, ROUNDS, SEEDING, estimate
from lineal.flows.queen_inputs import components
from lineal.methods.hashing import content_hash
from lineal.recipes.queen import QueenRecipe

__all__ = ["components", "estimate", "first_round", "funnel", "next_round"]


def first_round(claim: Claim) -> RoundResult:
    from lineal.flows.shards import free_gpus, run_shards
    from lineal.tasks.queen import mining, sampling, searches, training
    from lineal.tasks.rounds import recipe_of, shard_count

    recipe = recipe_of(claim, QueenRecipe)
    sampling.hold_out(claim)
    if recipe.start:
        return _evaluated(claim, training.import_start(claim), content_hash())

    # 1. The expert that reads the board.
    if recipe.trains_expert:
        positions = sampling.draw_positions(claim, "expert", recipe.expert.positions)
        shards = shard_count(positions, recipe.round.shard)
        run_shards(searches.label_shard, claim, "labels", shards, title="Shards labelled for the expert")
    free_gpus()
    encoder = training.make_encoder(claim)

    # 2. The teacher's explanations. They come before the curriculum, since a new tokenizer learns from them.
    positions = sampling.draw_positions(claim, "roots", recipe.seeding.positions)
    shards = shard_count(positions, recipe.round.shard)
    run_shards(mining.teach_shard, claim, "roots", shards, encoder, title="Shards explained by the teacher")
    dataset = mining.close_dataset(claim)

    # 3. The curriculum, each stage from the best weights of the one before.
    free_gpus()
    checkpoint = None
    positions = recipe.curriculum.positions + recipe.curriculum.validation
    for stage in recipe.curriculum.stages:
        sampling.draw_positions(claim, "curriculum", positions)
        with advising(recipe, CURRICULUM):
            checkpoint = training.train_stage(claim, stage, checkpoint, encoder)

    # 4. Seeding: training on the teacher's explanations.
    with advising(recipe, SEEDING):
        checkpoint = training.train_first(claim, checkpoint, encoder)
    return _evaluated(claim, checkpoint, dataset)


def next_round(claim: Claim) -> RoundResult:
    from lineal.flows.shards import free_gpus, run_shards
    from lineal.tasks.queen import mining, own_games, sampling, training
    from lineal.tasks.rounds import recipe_of, shard_count

    recipe = recipe_of(claim, QueenRecipe)

    # 1. Sample positions, from the sources and from the checkpoint's own games.
    positions = sampling.draw_positions(claim, "roots", recipe.round.roots - recipe.own_roots)
    if recipe.own_roots:
        shards = shard_count(recipe.openings, recipe.openings_per_shard)
        with advising(recipe, GENERATION):
            run_shards(own_games.play_shard, claim, "own games", shards, title="Shards of own games")
        positions = own_games.draw_from_games(claim)

    # 2 to 5. Generate, recurse, merge, filter.
    shards = shard_count(positions, recipe.round.shard)
    with advising(recipe, GENERATION):
        run_shards(mining.mine_shard, claim, "roots", shards, title="Shards mined")
    dataset = mining.close_dataset(claim)

    # 6. Train.
    free_gpus()
    with advising(recipe, ROUNDS):
        checkpoint = training.train_next(claim)
    return _evaluated(claim, checkpoint, dataset)


def funnel(connection: Connection, round_id: int) -> Funnel:
    return {"roots": datasets.funnel(connection, round_id)}


def _evaluated(claim: Claim, checkpoint: int, dataset: str) -> RoundResult:
    from lineal.flows.shards import run_shards
    from lineal.tasks.queen.evaluation import answer_shard, evaluation_shards, grade_answers
    from lineal.tasks.rounds import recipe_of

    shards = evaluation_shards(claim)
    with advising(recipe_of(claim, QueenRecipe), GENERATION):
        run_shards(answer_shard, claim, "answers", shards, checkpoint, title="Held-out shards explained")
    grade_answers(claim)
    return RoundResult(checkpoint, dataset)
