import itertools

import chess
import numpy as np
import pytest
import torch

from lineal.methods.errors import InputError
from lineal.models.lc0.encoder import Lc0Encoder
from lineal.models.lc0.planes import input_planes
from lineal.models.queen.encoder import build_encoder, load_encoder, save_encoder
from lineal.recipes.models import EncoderSettings
from tests.lc0_networks import KINDS, random_network, write_message, write_network

FENS = [chess.STARTING_FEN, "r3k2r/pP3ppp/8/8/3pP3/8/5PPP/R3K2R b KQkq e3 0 20"]


def attention_by_definition(x, stored, heads):
    """One square against another, straight from the tensors in the file."""
    q, k, v = (x @ stored[field].T + stored[field + 1] for field in (1, 3, 5))
    size, mixed = q.shape[1] // heads, np.zeros_like(q)
    tables = [stored.get(field, np.zeros((q.shape[1], 225))) for field in (10, 11, 12)]
    for head, i in itertools.product(range(heads), range(64)):
        own, rows = slice(head * size, (head + 1) * size), [d * heads + head for d in range(size)]
        logits, values = [], []
        for j in range(64):
            column = 15 * (i // 8 - j // 8 + 7) + (i % 8 - j % 8 + 7)
            a_q, a_k, a_v = (table[rows, column] for table in tables)
            logits.append((q[i, own] @ k[j, own] + q[i, own] @ a_q + k[j, own] @ a_k) / size**0.5)
            values.append(v[j, own] + a_v)
        mixed[i, own] = np.exp(logits) / np.exp(logits).sum() @ np.array(values)
    return mixed @ stored[7].T + stored[8]


@pytest.mark.parametrize("absent", [(), (10, 12), (11,)])
def test_relative_position_encoding_agrees_with_its_definition(absent, tmp_path):
    network = random_network("bt5", layers=1)
    stored = network[10][27][0][1]
    for field in absent:
        del stored[field]
    encoder = Lc0Encoder.from_file(write_message(tmp_path / "net.pb.gz", network, encoding=4))
    x = encoder(FENS)[0]
    ours = encoder.network.layers[0].attention(x, None)[1]
    assert np.abs(ours.numpy() - attention_by_definition(x[1].double().numpy(), stored, heads=2)).max() < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_recipes_network_gives_every_state_and_survives_saving(kind, tmp_path):
    path = write_network(tmp_path / "net.pb.gz", kind, layers=3)
    encoder = build_encoder(EncoderSettings(kind="lc0", path=str(path)))
    states = encoder(FENS)
    assert (encoder.depth, encoder.width) == (4, 16)
    assert [state.shape for state in states] == [(2, 64, 16)] * 4
    assert not any(parameter.requires_grad for parameter in encoder.parameters())
    torch.testing.assert_close(encoder(FENS[1:])[-1][0], states[-1][1])

    save_encoder(encoder, tmp_path / "first")
    path.unlink()
    loaded = load_encoder(tmp_path / "first")
    assert all(map(torch.equal, loaded(FENS), states))
    save_encoder(loaded, tmp_path / "second")
    for file in (tmp_path / "first").iterdir():
        assert file.read_bytes() == (tmp_path / "second" / file.name).read_bytes()

    halved = loaded.bfloat16()(FENS)[-1]
    assert halved.dtype == torch.bfloat16 and (halved - states[-1]).abs().mean() < 0.05


def test_on_the_meta_device_a_file_gives_its_shape_and_no_weights(tmp_path):
    settings = EncoderSettings(kind="lc0", path=str(write_network(tmp_path / "net.pb.gz", "bt5")))
    with torch.device("meta"):
        empty = build_encoder(settings)
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert empty.config == build_encoder(settings).config


def test_a_damaged_saved_encoder_is_refused(tmp_path):
    save_encoder(Lc0Encoder.from_file(write_network(tmp_path / "net.pb.gz")), tmp_path / "saved")
    (tmp_path / "saved/lc0.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="no whole Lc0 encoder"):
        load_encoder(tmp_path / "saved")


def test_an_en_passant_square_without_a_capture_changes_nothing():
    fen = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq {} 0 1"
    assert torch.equal(*input_planes([chess.Board(fen.format("e3")), chess.Board(fen.format("-"))]))
