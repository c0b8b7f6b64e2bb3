"""The ablations, a teacher that follows an Lc0 network, and a start from a released checkpoint."""

import chess
import pytest
from sqlalchemy import update

from lineal.db.queen.tables import roots as roots_table
from lineal.flows.queen import components
from lineal.flows.run import run
from lineal.lineage.replay import replay
from lineal.methods.errors import InputError
from lineal.models.lc0.encoder import Lc0Encoder
from lineal.models.queen.encoder import Encoder
from lineal.models.queen.expert import Expert
from lineal.models.queen.released import load_released
from lineal.recipes.loading import load_recipe
from lineal.tasks.queen.players import find_checkpoint
from lineal.workspace.database import database
from tests import tiny
from tests.lc0_networks import write_tower
from tests.released_folder import PROMPT, write_release

LEAST = tiny.QUEEN | {
    "held_out.positions": 2,
    "seeding.positions": 8,
    "seeding.train.steps": 2,
    "sampling.max_tokens": 8,
    "curriculum.steps": [2, 2, 2, 2],
}


def labels(sql, name):
    rows = sql(f"SELECT label FROM checkpoint_lineage WHERE experiment = '{name}' ORDER BY checkpoint_id")
    return [row["label"] for row in rows]


@pytest.mark.parametrize(
    ("name", "change", "made", "prefix", "blocks"),
    [
        ("prefix", {"bridge.kind": "prefix"}, ["Expert", "Curriculum-2", "Pawn-1"], 64, 0),
        ("no-encoder", {"encoder.kind": "none"}, ["Curriculum-2", "Pawn-1"], 0, 0),
        ("no-curriculum", {"curriculum.stages": []}, ["Expert", "Pawn-1"], 0, 2),
    ],
)
def test_an_ablation_is_one_setting(sql, name, change, made, prefix, blocks):
    status = run("queen-smoke", name=name, rounds=0, overrides=LEAST | change)
    assert labels(sql, name) == made
    assert status.rounds[0].metrics["no_mistake"].count == 2
    model = find_checkpoint(name).model
    assert (model.prefix_length, len(model.blocks())) == (prefix, blocks)


def test_queen_maia_explains_the_networks_moves_and_replays_without_it(lineal, sql, tmp_path):
    network = write_tower(tmp_path / "net.pb.gz")
    overrides = {key: value for key, value in LEAST.items() if not key.startswith("curriculum")}
    overrides |= {"encoder.path": str(network), "sources.endgames": ["KRPvKR"], "held_out.nodes": 100}
    run("queen-maia", name="followed", rounds=0, overrides=overrides | {"sources.decisive": True})
    roots = sql("""SELECT id, fen, expert_moves FROM roots JOIN experiment_rounds USING (round_id)
                   WHERE experiment = 'followed'""")
    ranked = Lc0Encoder.from_file(network).likeliest_moves([root["fen"] for root in roots])
    assert len(roots) == 8
    assert [root["expert_moves"] for root in roots] == [" ".join(map(str, moves[:3])) for moves in ranked]
    likeliest = chess.Board(roots[0]["fen"]).san(ranked[0][0])
    assert f"Expert {likeliest}" in lineal("why", "--root", roots[0]["id"]).stdout

    network.unlink()
    assert replay("followed").mismatches == 0
    assert replay("followed", overrides={"teacher.template.sentences": 0}).changed
    row = update(roots_table).where(roots_table.c.id == roots[0]["id"])
    for moves in ("a1h7", " ".join(map(str, ranked[0][2::-1])), roots[0]["expert_moves"]):
        with database().begin() as connection:
            connection.execute(row.values(expert_moves=moves))
        assert bool(replay("followed").mismatches) == (moves != roots[0]["expert_moves"])


def test_a_teacher_cannot_follow_an_expert_that_has_no_moves(monkeypatch):
    following = {"teacher.moves": "expert"}
    with pytest.raises(InputError, match="leaves no expert"):
        load_recipe("queen-smoke", following | {"encoder.kind": "none"})
    with pytest.raises(InputError, match="chooses its own moves"):
        load_recipe("queen-smoke", following | {"teacher.kind": "chat", "teacher.chat.model": "any"})
    monkeypatch.setattr(Expert, "likeliest_moves", Encoder.likeliest_moves)
    with pytest.raises(InputError, match="no policy for the teacher"):
        components(load_recipe("queen-smoke", following), 0)


def test_a_released_folder_becomes_pawn_1_and_a_round_follows(lineal, sql, tmp_path):
    write_release(release := tmp_path / "release")
    # Random weights write no evaluation, so only a root with a mate in one can become an example.
    mates = tmp_path / "mates.fen"
    mates.write_text(
        "\n".join(f"6k1/5ppp/8/8/8/{row}/8/R3K3 w - - 0 1" for row in ("8", "7P", "6P1", "5P2", "4P3", "3P4"))
    )
    overrides = LEAST | {"start": str(release), "sources.endgames": [], "sources.shares.own_games": 0}
    overrides |= {"rules.depth": 0, "round.roots": 4, "train.steps": 2, "train.batch": 2}
    status = run("queen-smoke", name="from-release", files={"positions": [mates]}, overrides=overrides)
    assert labels(sql, "from-release") == ["Expert", "Pawn-1", "Pawn-2"]
    assert status.rounds[1].metrics["examples"].value == 4
    theirs = load_released(release).state_dict()
    first, second = (find_checkpoint(f"from-release@{number}").model for number in (0, 1))
    assert first.prompt == second.prompt == PROMPT
    assert all(weight.equal(theirs[name]) for name, weight in first.state_dict().items())
    changed = {
        name.partition(".")[0]
        for name, weight in second.state_dict().items()
        if not weight.equal(theirs[name])
    }
    assert changed == {"bridge", "language"}

    (release / "xattn.pt").write_bytes(b"cut short")
    refused = lineal("run", "queen-smoke", "--set", f"start={release}", "--dry-run", expect=2)
    assert "Download the whole release again" in refused.stderr
