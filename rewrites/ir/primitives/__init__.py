"""The primitives, one record each, by family."""

from stillgraph.rewrites.ir.primitives.dynamic import *
from stillgraph.rewrites.ir.primitives.leaves import *
from stillgraph.rewrites.ir.primitives.moving import *
from stillgraph.rewrites.ir.primitives.network import *
from stillgraph.rewrites.ir.primitives.pointwise import *
from stillgraph.rewrites.ir.primitives.record import Primitive
from stillgraph.rewrites.ir.primitives.recurrent import *
from stillgraph.rewrites.ir.primitives.reducing import *

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Primitive))
