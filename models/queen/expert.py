"""The default encoder: a small transformer over the 64 squares, which learns from an engine's labels."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import chess
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lineal.methods.errors import InputError
from lineal.models.queen.encoder import Encoder
from lineal.models.weights import load_weights, save_tensors
from lineal.recipes.models import EncoderSettings

# What a square can hold: nothing, own pieces, the opponent's, a rook of either that may castle, en passant.
_CONTENTS = ".PNBRQKpnbrqkCce"
_CODES = str.maketrans({symbol: chr(code) for code, symbol in enumerate(_CONTENTS)})
_EXPANDED = str.maketrans({str(count): "." * count for count in range(1, 9)})
_CASTLING = {"K": (chess.H1, "C"), "Q": (chess.A1, "C"), "k": (chess.H8, "c"), "q": (chess.A8, "c")}


def square_codes(fen: str) -> bytes:
    """The content of each square, seen from the side to move. Building a `chess.Board` takes far longer."""
    placement, turn, castling, passed = [*fen.split(), "-", "-"][:4]
    squares = list("".join(reversed(placement.translate(_EXPANDED).split("/"))))
    for right in castling.strip("-"):
        square, symbol = _CASTLING[right]
        squares[square] = symbol
    text = "".join(squares)
    if turn == "b":
        text = "".join(text[start : start + 8] for start in range(56, -1, -8)).swapcase()
    if passed != "-":
        square = 40 + chess.FILE_NAMES.index(passed[0])
        text = f"{text[:square]}e{text[square + 1 :]}"
    return text.translate(_CODES).encode()


def move_index(uci: str, turn: chess.Color) -> int:
    """64 · from + to, seen from the side to move. Promotions on one square share an index."""
    return _white_index(uci) ^ (0 if turn == chess.WHITE else 56 * 64 + 56)


@functools.cache
def _white_index(uci: str) -> int:
    return 64 * chess.parse_square(uci[:2]) + chess.parse_square(uci[2:4])


def _likeliest(board: chess.Board, logits: Sequence[float]) -> list[chess.Move]:
    """Of promotions, which share a logit, the queen comes first."""
    return sorted(
        board.legal_moves,
        key=lambda move: (logits[move_index(move.uci(), board.turn)], move.promotion or 0),
        reverse=True,
    )


class ExpertLogits(NamedTuple):
    """The expert's predictions, with one row for each board."""

    value: Tensor
    """The logit of the win rate."""
    moves: Tensor
    """[boards, 4096], by `move_index`. Illegal moves are not masked: the expert learns the rules too."""
    ends: Tensor
    """[boards, 64, 2]: the logits that a good move starts, and ends, on each square."""


class _ExpertLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.forward_norm = nn.LayerNorm(width)
        self.projection = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        # An attention bias for each head and offset between two squares. Each head starts with its own range.
        steps = torch.arange(-7, 8).abs()
        distance = torch.maximum(steps[:, None], steps[None]).flatten()
        slopes = 2 * torch.arange(heads) / heads
        self.offsets = nn.Embedding(225, heads, _weight=-distance[:, None] * slopes)

    def forward(self, squares: Tensor, offsets: Tensor) -> Tensor:
        parts = self.projection(self.attention_norm(squares)).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        bias = self.offsets(offsets).permute(2, 0, 1)[None].to(query.dtype).contiguous()
        if bias.requires_grad and bias.is_cpu and torch.is_grad_enabled():
            # The fused kernel has no gradient for a bias, and its fallback is slower than this.
            mixed = ((query * query.shape[-1] ** -0.5) @ key.mT).add_(bias).softmax(dim=-1) @ value
        else:
            mixed = scaled_dot_product_attention(query, key, value, bias)
        squares = squares + self.output(mixed.transpose(1, 2).flatten(2))
        output: Tensor = squares + self.feed_forward(self.forward_norm(squares))
        return output


class Expert(Encoder):
    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.depth = layers + 1
        self.heads = heads
        self.contents = nn.Embedding(len(_CONTENTS), width)
        self.squares = nn.Embedding(64, width)
        self.files = nn.Embedding(8, width)
        self.ranks = nn.Embedding(8, width)
        for table in (self.contents, self.squares, self.files, self.ranks):
            nn.init.normal_(table.weight, std=0.5 if table is self.contents else 0.25)
        self.layers = nn.ModuleList(_ExpertLayer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.pairs = nn.Linear(width, 2 * width)
        self.ends = nn.Linear(width, 2)
        self.value = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, fens: Sequence[str]) -> list[Tensor]:
        return self.states([square_codes(fen) for fen in fens])

    def states(self, boards: Sequence[bytes]) -> list[Tensor]:
        device = self.norm.weight.device
        codes = torch.frombuffer(bytearray().join(boards), dtype=torch.uint8).view(-1, 64).to(device).long()
        square = torch.arange(64, device=device)
        place = square // 8 * 15 + square % 8
        offsets = place[:, None] - place[None] + 112
        contents = self.contents(codes)
        positions = self.squares(square) + self.files(square % 8) + self.ranks(square // 8)
        states = [contents + positions]
        for layer in self.layers:
            states.append(layer(states[-1], offsets))
        return states

    def judge(self, boards: Sequence[bytes]) -> ExpertLogits:
        squares = self.norm(self.states(boards)[-1])
        origins, targets = self.pairs(squares).chunk(2, dim=-1)
        ends = self.ends(squares)
        moves = origins @ targets.mT * self.width**-0.5 + ends[:, :, None, 0] + ends[:, None, :, 1]
        pooled = torch.cat([squares.mean(dim=1), squares.amax(dim=1)], dim=-1)
        return ExpertLogits(self.value(pooled)[:, 0].float(), moves.flatten(1).float(), ends.float())

    def likeliest_moves(self, fens: Sequence[str]) -> list[list[chess.Move]]:
        logits = self.judge([square_codes(fen) for fen in fens]).moves.tolist()
        return list(map(_likeliest, map(chess.Board, fens), logits))

    @classmethod
    def build(cls, settings: EncoderSettings) -> Self:
        if settings.path:
            return cls.load(Path(settings.path))
        return cls(settings.layers, settings.width, settings.heads)

    def save(self, folder: Path) -> None:
        sizes = {"layers": len(self.layers), "width": self.width, "heads": self.heads}
        (folder / "expert.json").write_text(json.dumps(sizes) + "\n")
        save_tensors(self.state_dict(), folder / "expert.safetensors")

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            sizes = json.loads((folder / "expert.json").read_text())
            EncoderSettings(**sizes)  # A huge size would fill the memory before any weight is compared.
            expert = cls(**sizes)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{folder} holds no expert: {error}. Name a checkpoint's encoder folder."
            ) from None
        load_weights(expert, folder / "expert.safetensors")
        return expert
