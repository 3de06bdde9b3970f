"""Builders of the primitives. Each gives the result's shape, and skips work that changes nothing.

They trust their caller: axes are not negative, indices are in range, and sizes that must agree do.
"""

from stillgraph.rewrites.ir.ops.broadcasting import *
from stillgraph.rewrites.ir.ops.dynamic import *
from stillgraph.rewrites.ir.ops.elementwise import *
from stillgraph.rewrites.ir.ops.moving import *
from stillgraph.rewrites.ir.ops.network import *
from stillgraph.rewrites.ir.ops.recurrent_layers import *
from stillgraph.rewrites.ir.ops.reducing import *
