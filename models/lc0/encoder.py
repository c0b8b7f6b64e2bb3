"""An Lc0 network as Queen's expert encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import chess
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lineal.methods.errors import InputError
from lineal.models.lc0.config import Lc0Config, NetworkConfig
from lineal.models.lc0.download import network_file
from lineal.models.lc0.moves import legal_numbers
from lineal.models.lc0.planes import input_planes
from lineal.models.lc0.reader import build_network, read_config, read_network
from lineal.models.lc0.states import heads_state, labelled_states
from lineal.models.queen.encoder import Encoder
from lineal.recipes.models import EncoderSettings

_CONFIG = "lc0.json"
_WEIGHTS = "lc0.safetensors"


class NetworkOutput(NamedTuple):
    """The network's policy and value for a position, without any search."""

    policy: dict[chess.Move, float]
    """A logit for each legal move."""
    win: float
    """The probability that the side to move wins."""
    draw: float
    loss: float


class Lc0Encoder(Encoder):
    """A frozen Lc0 network. Built from a config alone, it has random weights (none on the meta device)."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.width = config.width
        self.depth = config.depth
        self.network = build_network(config).requires_grad_(False)

    def forward(self, fens: Sequence[str]) -> list[Tensor]:
        boards = [chess.Board(fen) for fen in fens]
        planes = input_planes(boards)
        states: list[Tensor] = self.network(planes)
        if isinstance(self.config, Lc0Config):
            return states
        legal = [legal_numbers(board).values() for board in boards]
        heads = heads_state(self.network.policy(states[-1]), legal, self.network.value(states[-1]))
        return labelled_states(planes, states, heads)

    def evaluate(self, fens: Sequence[str]) -> list[NetworkOutput]:
        boards = [chess.Board(fen) for fen in fens]
        last = self.network(input_planes(boards))[-1]
        logits = self.network.policy(last).float().tolist()
        outcomes = self.network.value(last).float().softmax(dim=-1).tolist()
        return [
            NetworkOutput({move: row[number] for move, number in legal_numbers(board).items()}, *outcome)
            for board, row, outcome in zip(boards, logits, outcomes, strict=True)
        ]

    def likeliest_moves(self, fens: Sequence[str]) -> list[list[chess.Move]]:
        policies = [output.policy for output in self.evaluate(fens)]
        return [sorted(policy, key=policy.__getitem__, reverse=True) for policy in policies]

    @classmethod
    def from_weights(cls, config: NetworkConfig, weights: Mapping[str, Tensor]) -> Self:
        """Takes over the tensors, as `read_network` names them. Raises RuntimeError if they do not fit."""
        with torch.device("meta"):
            encoder = cls(config)
        encoder.network.load_state_dict(weights, assign=True)
        return encoder.eval()

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Reads a `.pb.gz` network, or an unpacked one."""
        return cls.from_weights(*read_network(path))

    @classmethod
    def build(cls, settings: EncoderSettings) -> Self:
        """On the meta device only the file's shape is read."""
        path = network_file(settings)
        return cls(read_config(path)) if torch.get_default_device().type == "meta" else cls.from_file(path)

    def save(self, folder: Path) -> None:
        (folder / _CONFIG).write_text(self.config.model_dump_json(indent=2) + "\n")
        weights = {name: tensor.contiguous() for name, tensor in self.network.state_dict().items()}
        save_file(weights, folder / _WEIGHTS)

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            config: NetworkConfig = TypeAdapter(NetworkConfig).validate_json((folder / _CONFIG).read_bytes())
            return cls.from_weights(config, load_file(folder / _WEIGHTS))
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder} holds no whole Lc0 encoder: {error}") from None
