"""What an exact resume needs beside the weights. Nothing here needs an agent."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict

    # What only one rank knows, by name. Each part is sent again only when it has changed.
    Parts = Dict[str, bytes]
