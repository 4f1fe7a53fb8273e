"""What one call of `to_minibatch`'s model computed, for ``print`` and for the warning."""

from torch.nn import Module

from pyg_sage_ext.nn.deferred import errors


class Report:
    def __init__(self, model: Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.layers: dict[object, str] = {}
        self.causes: list[str] = []
        self.costly: list[str] = []  # the causes that made a layer compute all its rows

    def label(self, module: Module) -> str:
        name, kind = self.names.get(module), type(module).__name__
        return f"{name} ({kind})" if name else kind

    def add_layer(self, node: object, conv: Module, rows: int | None, total: int) -> None:
        done = (
            "skipped, since it reaches no seed" if rows is None else f"{rows:,} of {total:,} rows"
        )
        self.layers[node] = f"{self.label(conv)}: {done}"

    def add_cause(self, reason: str, is_costly: bool) -> None:
        """Call it from inside the operation, so that the module and the line can be found."""
        owners = (frame.f_locals.get("self") for frame in errors.frames())
        owner = next((each for each in owners if isinstance(each, Module)), None)
        if owner is not None and self.names.get(owner) and self.label(owner) != reason:
            reason += f" in {self.label(owner)}"
        cause = f"{reason}, at {where}" if (where := errors.line()) else reason
        self.causes += [] if cause in self.causes else [cause]
        self.costly += [cause] if is_costly else []

    def lines(self) -> list[str]:
        lines = ["In the last call:", *(f"  {layer}" for layer in self.layers.values())]
        if self.causes:
            lines += ["All rows were needed by:", *(f"  {cause}" for cause in self.causes)]
        return lines

    def warning(self, caller: str) -> str | None:
        if not self.costly:
            return None
        way_out = (
            "to_minibatch(model, batch_norm='kept_rows') takes its statistics over the needed rows."
            if self.costly[-1].startswith("batch_norm")
            else "Leave it out, or give each layer its block from to_blocks(batch)."
        )
        return (
            f"{caller} loses most of its speed, because every row is computed up to "
            f"{self.costly[-1]}\n{way_out} Printing to_minibatch's model shows each layer's rows."
        )
