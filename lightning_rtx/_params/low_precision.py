"""Sort a run's low-precision weights into trained ones, moving averages and the rest."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from lightning_rtx._params.averages import Average, add_master, remove_master
from lightning_rtx._params.frozen.models import restore
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.rounding import RoundingMonitor
from lightning_rtx._params.sharded_tensor import ShardedTensor


class LowPrecisionWeights:
    """Gives a master to each weight that may be a moving average, so that its updates count."""

    def __init__(self, masters: Masters, level: str) -> None:
        self.names: dict[Tensor, str] = {}
        """Each low-precision parameter, with its name in quotes."""
        self.averages: set[Tensor] = set()
        self.rounding = RoundingMonitor(level)
        self._masters, self._level = masters, level
        self._frozen: set[Tensor] = set()
        """Those that were frozen at setup."""

    def add_model(self, model: nn.Module, downcast: Mapping[Tensor, Tensor]) -> None:
        for parameter in model.parameters():  # a copy of a model may be trained in its turn
            if isinstance(parameter, Average) and parameter not in self.averages:
                remove_master(parameter)
        self.names.update((p, f"'{name}'") for name, p in model.named_parameters() if p in downcast)
        self._frozen.update(p for p in downcast if not p.requires_grad)

    def prevent_stalls(self, in_optimizers: set[Tensor]) -> None:
        """Call this when `rounding` is due. Any weight that the script changes gets a master."""
        # Lightning freezes trained parameters too, while another optimizer has its turn.
        trained = in_optimizers - {p for p in self._frozen if not p.requires_grad}
        self.find_averages(trained)
        names = self.names
        stepped = {p: name for p, name in names.items() if p in trained}
        others = {p: n for p, n in names.items() if p not in trained and p not in self.averages}
        self.rounding.check_sharded(
            {p: n for p, n in others.items() if isinstance(p, ShardedTensor)}
        )
        for parameter in self.rounding.changed_among(p for p in others if type(p) is nn.Parameter):
            self._add_average(parameter)
        if self._level == "o3":
            self.rounding.check_trained([p for p in stepped if p.requires_grad])

    def restore_edited(self) -> None:
        """Call this at each step. An offloaded weight that the script edits gets a master."""
        for parameter in self.rounding.edited_among(p for p in self.names if not p.requires_grad):
            restore([parameter])
            self._add_average(parameter)

    def find_averages(self, trained: set[Tensor] | None = None) -> None:
        """Any other weight of a trained one's shape may be its moving average, so gets a master.

        Until the `trained` ones are known, those that need a gradient are taken for them.
        """
        if trained is None:
            trained = {p for p in self.names if p.requires_grad} - self.averages
        self.remove_averages(trained)
        shapes = {parameter.shape for parameter in trained}
        for parameter in self.names.keys() - trained:
            if type(parameter) is nn.Parameter and parameter.shape in shapes:
                self._add_average(parameter)

    def _add_average(self, parameter: Tensor) -> None:
        masters = self._masters
        masters.mastered.discard(parameter)
        values = masters.pop_master(parameter)
        # Replicas would differ if only the owner began from the unrounded values.
        add_master(parameter, None if masters.partition.is_sharded(parameter) else values)
        self.averages.add(parameter)

    def remove_averages(self, parameters: Iterable[Tensor]) -> None:
        """Make any averages among these parameters ordinary weights again."""
        for parameter in self.averages.intersection(parameters):
            self.averages.remove(parameter)
            if isinstance(parameter, Average) and (values := remove_master(parameter)) is not None:
                self._masters.set_master(parameter, values)
