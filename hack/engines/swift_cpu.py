"""For `swift rollout --external_plugins`: lets it start with no GPU to count or to wait for."""

import os

import swift.arguments.deploy_args

swift.arguments.deploy_args.get_device_count = lambda: 2
# Otherwise it is left empty, which vLLM takes for a sign that Triton will find a GPU later.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0,1")
