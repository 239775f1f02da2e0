"""Vector environments for training, on the same engine as evaluation."""

from gridarena.evaluator.vector.factory import POOL_FIRST_SEED, make_sb3_vec, make_vec

__all__ = ["POOL_FIRST_SEED", "make_sb3_vec", "make_vec"]
