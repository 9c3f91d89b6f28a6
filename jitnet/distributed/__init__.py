"""Training on several processes or machines, started by `mpiexec -n N python train.py`."""

from jitnet.distributed.job import barrier, local_rank, rank, size
from jitnet.distributed.parallel import DataParallel, average, broadcast, shard

__all__ = ["DataParallel", "average", "barrier", "broadcast", "local_rank", "rank", "shard", "size"]
