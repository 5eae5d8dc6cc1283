"""The tuned PyTorch peer of elliott/mlm.

It uses the fused `nn.LSTM`, batches sorted by length and each padded only to its own longest
caption, logits for real tokens only, and fused Adam. Its data sits on the device from the start,
and it never waits for a result within an epoch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmcap.config import Config
from mmcap.text.vocabulary import BOS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# JAX's float32 matmuls use TensorFloat-32 on a GPU, so the peer's may too.
torch.backends.cuda.matmul.allow_tf32 = True


class Model(nn.Module):
    def __init__(self, vocabulary: int, features: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.image = nn.Linear(features, hidden, bias=False)
        self.lstm = nn.LSTM(hidden, hidden)
        self.start = nn.Parameter(torch.zeros(2, 1, 1, hidden))
        self.output = nn.Linear(hidden, vocabulary)
        self.drop = nn.Dropout(dropout)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.xavier_uniform_(weight)

    def forward(self, image: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        """Logits at the flat positions `real` of the (steps, batch) tokens."""
        x = self.drop(self.embedding(tokens))
        x[0] += self.drop(self.image(image))
        h, c = self.start.expand(-1, -1, len(image), -1).contiguous()
        return self.output(self.lstm(x, (h, c))[0].flatten(0, 1).index_select(0, real))


class Trainer:
    def __init__(
        self, config: Config, vocabulary: int, captions: Sequence[list[int]], features: np.ndarray
    ) -> None:
        torch.manual_seed(config.seed)
        self._config, self._random = config.train, np.random.default_rng(config.seed)
        self._lengths = np.array([len(caption) for caption in captions])
        padded = nn.utils.rnn.pad_sequence([torch.tensor([BOS, *ids]) for ids in captions])
        self._tokens, self._features = padded.to(DEVICE), torch.tensor(features, device=DEVICE)
        sizes = (vocabulary, features.shape[1], config.model.hidden)
        self._model = Model(*sizes, config.model.dropout).to(DEVICE)
        self._optimizer = torch.optim.Adam(
            self._model.parameters(),
            config.train.learning_rate,
            weight_decay=2 * config.train.l2,
            fused=True,
        )

    def epoch(self) -> tuple[int, float]:
        """Train once over the data, and return the real tokens and their mean loss."""
        size, total = self._config.batch_size, torch.zeros((), device=DEVICE)
        order = np.lexsort((self._random.random(len(self._lengths)), self._lengths))
        for start in self._random.permutation(range(0, len(order), size)):
            lengths = self._lengths[chosen := order[start : start + size]]
            real = np.flatnonzero(np.arange(lengths.max())[:, None] < lengths)
            rows, positions = (
                torch.from_numpy(x).to(DEVICE, non_blocking=True) for x in (chosen, real)
            )
            tokens = self._tokens[: lengths.max() + 1, rows]
            logits = self._model(self._features[rows], tokens[:-1], positions)
            loss = functional.cross_entropy(
                logits, tokens[1:].flatten()[positions], reduction="sum"
            )
            self._optimizer.zero_grad()
            (loss / size).backward()
            self._optimizer.step()
            total += loss.detach()
        count = int(self._lengths.sum())
        return count, total.item() / count
