"""torchrun with two CPU ranks, which talk only over loopback."""

import sys

TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TWO_RANKS += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
