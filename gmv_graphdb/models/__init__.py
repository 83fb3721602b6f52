"""Models that extend message passing with cycle counts and with persistent states."""

from gmv_graphdb.models.moments import MomentGNN
from gmv_graphdb.models.persistent import PersistentMessagePassing, States

__all__ = ["MomentGNN", "PersistentMessagePassing", "States"]
