"""The operators that fill a prepared mask's storage, one for each kind of source."""

import torch

from ._names import renamed
from ._operator import Operator
from ._schema import Arguments, Schema, Values, bind

_FIELDS = {
    "samples": "prepared_shape[0]",
    "heads": "prepared_shape[1]",
    "queries": "prepared_shape[2]",
    "keys": "prepared_shape[3]",
    "block_queries": "block_size[0]",
    "block_keys": "block_size[1]",
    "capacity": "",  # given beside the outputs, since it may have been counted
}


def _preparer(name: str, source: str, *, counts: bool) -> Operator:
    """With `counts`, the default capacity is what the mask needs, and not the most that it can."""
    schema = Schema(
        f"{name}({source}, SymInt samples, SymInt heads, SymInt queries, SymInt keys, "
        "SymInt? capacity) -> Tensor[]"
    )
    measure = bind("prepare_mask_storage", ["room"], schema.names, room="capacity", **_FIELDS)
    count = bind("prepare_mask", ["partial_cells"], schema.names, **_FIELDS)
    fill = bind(
        "prepare_mask", ["prepared_storage", "room"], schema.names, room="capacity", **_FIELDS
    )

    def allocate(args: Arguments) -> Values:
        """The size is for C to say, and may depend on the values. So it is filled here too."""
        first = args[0]
        if first.untyped_storage().device.type == "meta":  # as a fake tensor's is
            size = 0 if first.is_meta else torch.library.get_ctx().new_dynamic_size()
            return (first.new_empty(size, dtype=torch.int32),)
        try:
            capacity = args.capacity
            if counts and capacity is None and measure((None,), args) > measure((0,), args):
                partial_cells = first.new_empty(1, dtype=torch.int64)
                count((partial_cells,), args)
                capacity = int(partial_cells)
            storage = first.new_empty(measure((capacity,), args), dtype=torch.int32)
            fill((storage, capacity), args)
        except ValueError as error:
            raise renamed(error) from None
        return (storage,)

    return Operator(schema, allocate, lambda _outputs, _args: None)


from_tensor = _preparer("prepare_mask", "Tensor mask", counts=False)
from_intervals = _preparer("prepare_intervals", "Tensor key_begin, Tensor key_end", counts=True)
from_blocks = _preparer(
    "prepare_blocks",
    "Tensor blocks, Tensor? partial_blocks, SymInt block_queries, SymInt block_keys",
    counts=True,
)
